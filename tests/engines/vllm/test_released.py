"""An engine with the released kvconn beside an engine with this one."""

import pytest

from tests.helpers import released
from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.fleets import Fleet, settle
from tests.helpers.vllm.pairs import Case
from tests.helpers.vllm.proxies import Proxy
from tests.helpers.vllm.servers import GPU

pytestmark = [pytest.mark.engine, pytest.mark.network]

WINDOWS = Case("gemma3_text", tolerance=0.4 if GPU else 0)


@pytest.fixture(scope="module", params=["llama", "gemma3_text"])
def fleet(request, tmp_path_factory):
    """Both engines take both roles and share a store. Gemma adds windows and their checkpoints."""
    with Fleet("file", request.param, tmp_path_factory.mktemp("released")) as fleet:
        del fleet.options["store_skip_slow"]  # The release would refuse it.
        old = fleet.start("released", "kv_both", env=released.environment("released"))
        new = fleet.start("new", "kv_both")
        fleet.pairs = [fleet.pair(old, new), fleet.pair(new, old)]
        for pair in fleet.pairs:
            pair.may_load_all = False
            if request.param == "gemma3_text":
                pair.case = WINDOWS
        # vLLM's log says where each line comes from, and only the release logs from here.
        assert "[pinning.py:32]" in old.log.read_text()
        assert "[pinning.py:32]" not in new.log.read_text()
        yield fleet


def test_hand_offs_in_both_directions(fleet):
    for pair in fleet.pairs:
        peer_tokens = 0
        for length in 17, 129, 700:
            pair.hand_off(random_prompt(length, pair.prefiller.url))
            peer_tokens += length - 1
        pair.wait_free()
        assert pair.backends() == {pair.case.backend}
        assert pair.decoder.metric("kvconn_hit_tokens_total", 'source="peer"') == peer_tokens


def test_each_loads_what_the_other_stored(fleet):
    for pair in fleet.pairs:
        prompt = random_prompt(600, ("stored", pair.prefiller.url))
        pair.judge(prompt, pair.prefiller.decode(prompt, None))
        settle(pair.prefiller)
        pair.decode(prompt, None, 592)
        assert pair.decoder.metric("kvconn_hit_tokens_total", 'source="store"') == 592


@pytest.mark.parametrize("version", ["new", "released"])
def test_either_proxy_hands_off_in_turn_between_the_two(fleet, version):
    if fleet.pairs[0].case is WINDOWS:
        pytest.skip("the model makes no difference to a proxy")
    for direction, pair in enumerate(fleet.pairs):
        engines = [pair.prefiller], [pair.decoder]
        with Proxy(fleet.folder / "proxy.log", *engines, version=version) as proxy:
            proxy.wait_healthy(1, 1)
            loaded = "kvconn_hit_tokens_total", 'source="peer"'
            expected = pair.decoder.metric(*loaded) + 3 * 49
            for i in range(3):  # A proxy's first request goes in turn whatever the engines are.
                # The seeds are fixed, as the judge does not know that min_tokens forbids EOS.
                prompt = random_prompt(50, (version, direction, i))
                reply = proxy.complete(prompt, 12, min_tokens=3)
                pair.judge(prompt, reply["choices"][0]["token_ids"])
            until(lambda: pair.decoder.metric(*loaded) == expected)  # noqa: B023
            assert proxy.total("hand_offs_total", "in-turn") == (3 if version == "new" else 0)
        pair.wait_free()

"""Caches that are more than one table of tokens, in running engines."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.helpers.models import make_model, random_prompt
from tests.helpers.vllm.fleets import Fleet, settle, warnings
from tests.helpers.vllm.pairs import Case, Pair
from tests.helpers.vllm.servers import CHUNK, GPU

pytestmark = pytest.mark.engine


@dataclass(frozen=True)
class Kind:
    model: str
    flags: tuple = ()
    tolerance: float = 0.4 if GPU else 0
    state: bool = False
    drafter: bool = False


KINDS = {
    "window": Kind("gemma3_text"),
    "shared-layers": Kind("gemma4_text"),
    "mamba": Kind("falcon_h1", ("--enable-prefix-caching",), 1.5 * GPU, state=True),
    "linear": Kind("qwen3_next", ("--enable-prefix-caching", "--dtype=bfloat16"), 0.4, state=True),
}
if GPU:
    PER_TOKEN = "--kv-cache-dtype=fp8_per_token_head", "--attention-backend=TRITON_ATTN"
    del KINDS["shared-layers"]
    KINDS |= {
        "fp8-per-token": Kind("llama", PER_TOKEN, tolerance=1.5),
        "drafter": Kind("llama", drafter=True),
    }


@pytest.fixture(scope="module", params=KINDS)
def fleet(request, tmp_path_factory):
    """Its `writer` hands off directly, and its `relay` through the store."""
    kind = KINDS[request.param]
    with Fleet("file", kind.model, tmp_path_factory.mktemp("kind")) as fleet:
        flags, fleet.cache = list(kind.flags), kind
        if kind.drafter:
            make_model(kind.model, fleet.folder / "draft", GPU, seed=1)
            drafter = {"model": str(fleet.folder / "draft"), "num_speculative_tokens": 3}
            flags.append(f"--speculative-config={json.dumps(drafter | {'method': 'draft_model'})}")
        fleet.flags = flags
        fleet.writer = fleet.start("writer", "kv_producer", *flags)
        fleet.relay = fleet.start("relay", "kv_producer", *flags, backend="store")
        fleet.reader = fleet.start("reader", "kv_consumer", *flags)
        servers = [server.wait_ready() for server in (fleet.writer, fleet.relay, fleet.reader)]
        yield fleet
        assert not any(map(warnings, servers))


def pair(fleet, prefiller, decoder=None):
    case = Case(fleet.cache.model, tolerance=fleet.cache.tolerance)
    return Pair(fleet.reference, prefiller, decoder or fleet.reader, case)


def loaded(fleet, server, prompt):
    """After a right answer, and the end of its saves."""
    before = server.loaded_tokens()
    pair(fleet, None, server).judge(prompt, server.decode(prompt, None))
    settle(server)
    return server.loaded_tokens() - before


@pytest.mark.parametrize("way", ["writer", "relay"])
def test_hand_off(fleet, way):
    engines = pair(fleet, getattr(fleet, way))
    # At 47 and 95, the prefiller's own window has just left a block that the decoder needs.
    for length in 1, 2, 4, 17, 47, 65, 95, CHUNK + 1, CHUNK + 4, 2 * CHUNK, 700:
        engines.hand_off(random_prompt(length, way))
    engines.wait_free()
    assert "kvconn: computing" not in fleet.reader.log.read_text()
    assert way == "relay" or engines.backends()


def test_many_hand_offs_at_once_with_shared_prefixes(fleet):
    engines, shared = pair(fleet, fleet.writer), random_prompt(150, "shared")
    prompts = [shared[: 50 * (i % 4)] + random_prompt(20 + 13 * i, "many") for i in range(12)]
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda p: fleet.reader.decode(p, fleet.writer.prefill(p)), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        engines.judge(prompt, output)
    engines.wait_free()
    assert "kvconn: computing" not in fleet.reader.log.read_text()


def test_what_was_loaded_serves_the_decoders_own_prefix_cache(fleet):
    engines, prompt = pair(fleet, fleet.writer), random_prompt(420, "cached")
    engines.hand_off(prompt)
    for length in 419, 401, 390, 385:
        branch = prompt[:length] + random_prompt(3, length)
        engines.judge(branch, fleet.reader.decode(branch, None))


def test_a_second_engine_goes_on_from_where_the_first_ended(fleet):
    prompt = random_prompt(1500, "turns")
    assert loaded(fleet, fleet.writer, prompt[:1200]) == 0
    first = loaded(fleet, fleet.reader, prompt)
    assert 0 < first < 1200 if fleet.cache.state else first in (1184, 1200)
    assert loaded(fleet, fleet.writer, prompt) >= first + (not fleet.cache.state) * 272


def test_a_shared_beginning_is_loaded_by_the_third_prompt(fleet):
    if fleet.cache.state:
        pytest.skip("a state exists only where vLLM leaves one")
    prompts = [random_prompt(600, "system") + random_prompt(400, i) for i in range(3)]
    servers = fleet.writer, fleet.reader, fleet.relay
    assert [loaded(fleet, *both) for both in zip(servers, prompts, strict=True)][2] == 512


@pytest.mark.gpu
def test_a_cache_of_measured_size_is_read_in_place(fleet):
    """vLLM's default, which it maps through VMM."""
    memory = ["--gpu-memory-utilization=0.1"]
    prefiller = fleet.start("measured", "kv_producer", *fleet.flags, memory=memory).wait_ready()
    engines = pair(fleet, prefiller)
    for length in 47, CHUNK + 1, 700:
        engines.hand_off(random_prompt(length, "measured"))
    engines.wait_free()
    assert engines.backends() == {"shm"}
    assert "Capturing CUDA graphs" in fleet.reader.log.read_text()


@pytest.mark.skipif(GPU, reason="each rank would need a GPU")
@pytest.mark.parametrize(
    ("name", "theirs", "ours", "loads"),
    [
        ("window", "-pp=2", "-tp=2", 199),
        ("mamba", "-tp=2", "-tp=2", 199),
        ("mamba", "-tp=2", "-tp=1", 0),
    ],
)
def test_several_ranks(tmp_path, name, theirs, ours, loads):
    """A state is not cut across ranks, so another TP is a miss."""
    with Fleet("file", KINDS[name].model, tmp_path) as fleet:
        fleet.options = {}
        servers = fleet.start("p", "kv_producer", theirs), fleet.start("d", "kv_consumer", ours)
        engines = Pair(fleet.reference, *(server.wait_ready() for server in servers))
        engines.hand_off(random_prompt(200, "ranks"), loads)
        engines.wait_free()
        assert loads or "cache does not fit" in engines.decoder.log.read_text()

"""Hand-offs between two real engines over NIXL."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.pairs import LLAMA, Pair, forced
from tests.helpers.vllm.servers import GPU


@pytest.mark.engine
def test_hand_offs_over_nixl(tmp_path):
    # The prompts then need several chunks each.
    case = replace(LLAMA, transfer=forced("nixl", nixl_staging="256KiB"), backend="nixl")
    pair = Pair.start(case, tmp_path)
    try:
        pair.prefiller.wait_ready()
        pair.decoder.wait_ready()
        for length in 2, 17, 700:
            pair.hand_off(random_prompt(length, "nixl"))

        def hand_off(prompt):
            pair.judge(prompt, pair.decoder.decode(prompt, pair.prefiller.prefill(prompt)))

        prompts = [random_prompt(20 + 31 * index, "nixl at once") for index in range(6)]
        before = pair.decoder.loaded_tokens()
        with ThreadPoolExecutor(len(prompts)) as threads:
            list(threads.map(hand_off, prompts))
        until(lambda: pair.decoder.loaded_tokens() - before == sum(map(len, prompts)))
        pair.wait_free()
        assert pair.failed_peer_loads() == 0
        assert pair.backends() == {"nixl"}
        memory = "GPU" if GPU else "host"
        assert f"from {memory} memory to {memory} memory;" in pair.decoder.log.read_text()
    finally:
        pair.stop()

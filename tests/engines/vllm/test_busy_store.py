"""A real engine that loads from a pinned store while other requests run, end and are preempted."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.models import random_prompt, shortfall
from tests.helpers.vllm.fleets import Fleet, settle
from tests.helpers.vllm.pairs import LLAMA
from tests.helpers.vllm.servers import GPU

pytestmark = pytest.mark.engine

CONVERSATIONS = 16
AT_ONCE = 6
TURNS = 3
# The cache holds about five histories, so a load takes blocks that were freed a moment ago.
FLAGS = "--block-size=16", "--num-gpu-blocks-override=140"


@pytest.mark.parametrize("model", ["llama", "deepseek_v3"])
def test_conversations_in_a_small_cache_load_their_histories(tmp_path, tmpfs, model):
    choices = random.Random(0)
    histories = [random_prompt(choices.randint(250, 350), each) for each in range(CONVERSATIONS)]
    store = {"store": f"file://{tmpfs}/{model}", "store_size": "2GiB" if GPU else "256MiB"}
    with Fleet(None, model, tmp_path) as fleet, ThreadPoolExecutor(AT_ONCE) as pool:
        server = fleet.start(
            "engine", "kv_both", *FLAGS, store_pin=True, store_skip_slow=False, **store
        ).wait_ready()
        earlier_tokens = 0
        for turn in range(TURNS):
            prompts = [history + random_prompt(20, turn) for history in histories]
            lengths = [choices.randint(16, 40) for _ in prompts]
            replies = pool.map(server.complete, prompts, lengths)
            answers = [reply["choices"][0]["token_ids"] for reply in replies]
            for prompt, answer in zip(prompts, answers, strict=True):
                assert shortfall(fleet.reference, prompt, answer) <= LLAMA.tolerance
            if turn:
                earlier_tokens += sum(map(len, histories))
            histories = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
            settle(server)

        # Saves may hold only part of so small a cache, so a few are dropped.
        assert server.loaded_tokens() > 0.7 * earlier_tokens
        assert 'stage="load"' not in server.call("/metrics")  # No load has failed.

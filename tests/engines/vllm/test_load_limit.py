"""Store hits under vLLM's --max-num-inflight-kv-loads."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm")

from kvconn.engines.requests import Phase
from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.rig_kinds import PLAIN
from tests.helpers.vllm.versions import since

pytestmark = since("0.34")

ONE_RUNS_TWO_LOAD = replace(PLAIN, arguments={"max_num_seqs": 1, "max_num_inflight_kv_loads": 2})


def test_store_hits_load_beside_a_full_batch_up_to_the_limit(rig):
    engine = rig(ONE_RUNS_TWO_LOAD, store=True)
    prompts = [random_prompt(300, seed) for seed in range(3)]
    for prompt in prompts:
        engine.decode(prompt)
    engine.clear_prefix_cache()

    running = engine.submit(random_prompt(5, "running"), 2000)
    engine.step()
    engine.submit(random_prompt(5, "too short to load, so it must not hold up the loads"))
    for prompt in prompts:
        engine.submit(prompt)

    def two_have_loaded():
        engine.step()
        assert running.num_output_tokens < 1000
        return engine.worker.good_loads == 2

    until(two_have_loaded)
    for _ in range(20):
        engine.step()
    assert len(engine.request_table.in_phase(Phase.WAITING)) == 2
    engine.abort(running)
    engine.drain()
    assert engine.worker.good_loads == 3

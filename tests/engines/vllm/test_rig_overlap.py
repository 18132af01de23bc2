"""Loads that write while the previous step runs, under vLLM's real scheduler.

The rig's steps end at once, so these tests compare blocks.
"""

import random
import time
from dataclasses import replace

import pytest

pytest.importorskip("vllm")

from kvconn.engines.vllm import compat
from tests.helpers.models import random_prompt
from tests.helpers.vllm.answering import AnsweringRig, AnsweringWorker
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN

BLOCK = PLAIN.block_size
# The cache holds under three of the requests below, so a freed block is soon taken again.
SMALL_CACHE = {"num_gpu_blocks_override": 24, "max_model_len": 256}


class WatchingWorker(AnsweringWorker):
    """It counts the loads by whether they may overlap the previous step, and notes conflicts."""

    def _init_executor(self):
        super()._init_executor()
        self.overlapping_loads = 0
        self.waiting_loads = 0
        self.conflicts = set()  # Blocks that a load might have written while they were in use.
        self._previous_blocks = set()

    def execute_model(self, output, non_block=False):
        step = output.kv_connector_metadata.step
        if step.overlaps_previous:
            self.overlapping_loads += len(step.loads)
            for load in step.loads:
                written = load.blocks[0][load.start // BLOCK :]
                self.conflicts |= self._previous_blocks.intersection(written)
        else:
            self.waiting_loads += len(step.loads)
        self._previous_blocks = set()
        for request_id in output.num_scheduled_tokens:
            self._previous_blocks.update(*self.scheduler.kv_cache_manager.get_block_ids(request_id))
        return super().execute_model(output, non_block)


class WatchingRig(AnsweringRig):
    worker_class = WatchingWorker


@pytest.fixture
def engine(rig, monkeypatch):
    monkeypatch.setattr("kvconn.store.backends.file._is_tmpfs", lambda _: True)

    def start(kind=PLAIN, overlaps=True, arguments=None):
        arguments = kind.arguments | {"async_scheduling": overlaps} | (arguments or {})
        kind = replace(kind, arguments=arguments)
        return rig(kind, store=True, rig_class=WatchingRig, store_answers=False)

    return start


def store(engine, prompts):
    for prompt in prompts:
        engine.decode(prompt)
        engine.clear_prefix_cache()


def churn(engine):
    """Load stored prompts while other requests end, are aborted, and are preempted."""
    choices = random.Random(0)
    prompts = [random_prompt(choices.randint(100, 140), number) for number in range(12)]
    store(engine, prompts)
    waiting = prompts * 5
    running = []
    deadline = time.monotonic() + 60
    while waiting or running:
        assert time.monotonic() < deadline
        if waiting and len(running) < 4:
            running.append(engine.submit(waiting.pop(), choices.randint(2, 40)))
        if choices.random() < 0.05:
            engine.abort(running[0])
        engine.step()
        running = [request for request in running if not request.is_finished()]
    engine.drain()


def load_beside_a_running_request(engine):
    prompt = random_prompt(600, "stored")
    store(engine, [prompt])
    other = engine.submit(random_prompt(20, "running"), 1500)
    for _ in range(4):
        engine.step()
    assert engine.decode([*prompt, 1]) > 0
    assert not other.is_finished()
    return engine.worker.overlapping_loads, engine.worker.waiting_loads


def test_no_load_overlaps_a_step_that_uses_its_blocks(engine):
    busy = engine(arguments=SMALL_CACHE)
    churn(busy)
    assert busy.worker.overlapping_loads > 10
    assert not busy.worker.conflicts


@pytest.mark.slow
def test_loads_wait_in_an_engine_that_frees_blocks_at_once(engine):
    """That is what vLLM does in the role kv_producer."""
    busy = engine(arguments=SMALL_CACHE)
    busy.scheduler.defer_block_free = False
    churn(busy)
    assert busy.worker.waiting_loads > 10
    assert not busy.worker.overlapping_loads


@pytest.mark.slow
def test_such_an_engine_would_have_conflicts(engine, monkeypatch):
    """This shows that the first test can fail."""
    monkeypatch.setattr(compat, "running_step_keeps_its_blocks", lambda _: True)
    busy = engine(arguments=SMALL_CACHE)
    busy.scheduler.defer_block_free = False
    churn(busy)
    assert busy.worker.conflicts


@pytest.mark.parametrize(
    "kind", [PLAIN, pytest.param(KINDS["eagle"], marks=pytest.mark.slow)], ids=["plain", "eagle"]
)
def test_a_load_overlaps_a_running_step(engine, kind):
    assert load_beside_a_running_request(engine(kind)) == (1, 0)


@pytest.mark.parametrize("name", ["window", pytest.param("linear", marks=pytest.mark.slow)])
def test_a_load_waits_if_running_requests_give_blocks_back(engine, name):
    assert load_beside_a_running_request(engine(KINDS[name])) == (0, 1)


@pytest.mark.slow
def test_a_load_waits_if_its_step_zeroes_blocks(engine, monkeypatch):
    busy = engine()
    unused = busy.scheduler.kv_cache_manager.block_pool.null_block.block_id
    monkeypatch.setattr(busy.scheduler, "_get_new_block_ids_to_zero", lambda: [unused])
    assert load_beside_a_running_request(busy) == (0, 1)


@pytest.mark.slow
def test_a_load_waits_without_async_scheduling(engine):
    assert load_beside_a_running_request(engine(overlaps=False)) == (0, 1)

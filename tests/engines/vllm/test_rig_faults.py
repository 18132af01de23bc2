"""Aborts, preemption, misses and backlogs under vLLM's real scheduler, a step at a time."""

import threading
import time
from dataclasses import replace

import pytest

pytest.importorskip("vllm")

from vllm.v1.request import RequestStatus

from kvconn.engines.requests import Phase
from kvconn.engines.vllm.scheduler import Scheduler
from kvconn.handoff.session import Source
from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.store.engines import entry_files, flip
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN
from tests.helpers.vllm.versions import since

each_transport = pytest.mark.parametrize("backend", ["shm", "tcp"])


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def with_blocks(kind, blocks, **arguments):
    small = {"num_gpu_blocks_override": blocks, "max_model_len": 600}
    return replace(kind, arguments=kind.arguments | small | arguments)


def step_until_loading(engine, request):
    def is_loading():
        engine.step()
        return request.status == RequestStatus.WAITING_FOR_REMOTE_KVS

    until(is_loading)


@pytest.fixture
def loads_may_run(monkeypatch):
    """Return an event that every load from a prefiller waits for, before it writes."""
    event = threading.Event()
    read = Source.read

    def read_later(*args):
        assert event.wait(20)
        return read(*args)

    monkeypatch.setattr(Source, "read", read_later)
    yield event
    event.set()


@each_transport
def test_a_late_write_for_an_aborted_request_lands_in_no_others_blocks(rig, loads_may_run, backend):
    prefiller = rig(PLAIN, backend=backend)
    decoder = rig(with_blocks(PLAIN, 40), backend=backend)
    prompt = random_prompt(400, "aborted")
    request = decoder.submit(prompt, **prefiller.prefill(prompt))
    step_until_loading(decoder, request)
    decoder.abort(request)
    other = decoder.submit(random_prompt(500, "next"), 40)  # It needs the same blocks.
    for _ in range(20):
        decoder.step()
    assert not other.num_output_tokens
    assert request.request_id in decoder.request_table.in_phase(Phase.DRAINING)
    prefiller.step()
    assert prefiller.request_table.in_phase(Phase.LEASED)  # The load has yet to read the blocks.
    loads_may_run.set()
    decoder.run(other)
    decoder.drain()
    prefiller.drain()


@pytest.mark.parametrize("backend", ["shm", slow("tcp"), slow("store")])
@pytest.mark.parametrize("name", ["window", slow("linear")])
def test_a_hundred_aborts_at_every_stage_leave_nothing(rig, name, backend):
    prefiller = rig(KINDS[name], backend=backend, store=backend == "store")
    decoder = rig(KINDS[name], backend=backend, store=backend == "store")
    for i in range(100):
        prompt = random_prompt(340 if i % 2 else 40, i)
        if i % 4 == 3:
            if name == "linear":  # Its prefill ends with the prompt, so the prompt must last.
                prompt *= 4
            engine = prefiller
            request = prefiller.submit(prompt, 9, do_remote_decode=True)
        else:
            engine = decoder
            request = decoder.submit(prompt, **prefiller.prefill(prompt))
        for _ in range(i % 5):
            engine.step()
        engine.abort(request)
    began = time.monotonic()
    decoder.drain()
    prefiller.drain()
    assert time.monotonic() - began < 5  # A lease that nobody released would last 30 s.
    prompt = random_prompt(99, "after")
    assert decoder.decode(prompt, prefiller.prefill(prompt)) == 98


@pytest.mark.slow
@pytest.mark.parametrize(("name", "blocks"), [("window", 100), ("linear", 26)])
def test_preemption_on_both_sides(rig, name, blocks):
    kind = with_blocks(KINDS[name], blocks, scheduler_reserve_full_isl=False)
    prefiller = rig(kind)
    decoder = rig(kind)
    prompts = [random_prompt(100, i) for i in range(6)]
    for prompt in prompts[:3]:
        prefiller.submit(prompt[::-1], 300)
    requests = [decoder.submit(prompt, 200, **prefiller.prefill(prompt)) for prompt in prompts[:2]]
    prefillers_requests = list(prefiller.scheduler.requests.values())
    for prompt in prompts[2:]:
        for _ in range(40):
            decoder.step()
            prefiller.step()
        requests.append(decoder.submit(prompt, 200, **prefiller.prefill(prompt)))
    decoder.drain()
    prefiller.drain()
    assert all(request.num_output_tokens == 200 for request in requests)
    assert any(request.num_preemptions for request in requests)
    assert any(request.num_preemptions for request in prefillers_requests)
    assert decoder.worker.good_loads >= 2


@pytest.mark.slow
@each_transport
def test_a_backed_up_decoder_keeps_its_lease_and_an_absent_one_loses_it(rig, backend):
    prefiller = rig(PLAIN, backend=backend, lease=1)
    decoder = rig(PLAIN, backend=backend)
    kept = random_prompt(50, "kept")
    lost = random_prompt(50, "lost")
    request = decoder.submit(kept, **prefiller.prefill(kept))
    late_params = prefiller.prefill(lost)
    time.sleep(2.5)
    prefiller.step()
    assert decoder.run(request).loaded_tokens == 49
    assert decoder.decode(lost, late_params) == 0
    prefiller.drain()
    assert decoder.failures() == {"miss lease_over": 1}
    assert prefiller.stats.data["leases_expired"] == [1]


@each_transport
def test_a_load_that_fails_is_recomputed_and_leaves_nothing_in_the_cache(
    rig, loads_may_run, backend
):
    prefiller = rig(KINDS["window"], backend=backend)
    decoder = rig(KINDS["window"], backend=backend, policy="recompute")
    prompt = random_prompt(300, "failed")
    request = decoder.submit(prompt, **prefiller.prefill(prompt))
    step_until_loading(decoder, request)
    prefiller.worker.connector.unregister_kv_caches()
    loads_may_run.set()
    decoder.drain()
    assert decoder.worker.failed_loads == [request.request_id]
    assert request.num_output_tokens == 3
    decoder.decode([*prompt, 5])


def test_a_load_that_fails_its_request_leaves_nothing(rig, loads_may_run):
    """Under the policy "fail", vLLM finishes the request before it reports the load's end."""
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    prompt = random_prompt(100, "failed")
    request = decoder.submit(prompt, **prefiller.prefill(prompt))
    step_until_loading(decoder, request)
    prefiller.worker.connector.unregister_kv_caches()
    loads_may_run.set()
    decoder.drain()
    prefiller.drain()
    assert request.status == RequestStatus.FINISHED_ERROR


def test_a_damaged_store_in_a_small_cache_does_not_stop_the_queue(rig, tmp_path):
    """A second load has no room beside what vLLM has reserved for the same request."""
    engine = rig(with_blocks(PLAIN, 26, max_model_len=352), store=True)
    prompt = random_prompt(321, "damaged")
    engine.decode(prompt)
    engine.clear_prefix_cache()
    flip(entry_files(tmp_path / "store")[0], 5000)
    request = engine.submit(prompt)
    engine.drain()
    assert request.num_output_tokens == 3
    assert engine.failures() == {"load damaged": 1}


def test_misses_are_counted_by_cause(rig):
    prefiller = rig(KINDS["linear"])
    decoder = rig(KINDS["linear"])
    prompt = random_prompt(60, "misses")
    params = prefiller.prefill(prompt)
    assert decoder.decode(random_prompt(60, "no ticket"), {"do_remote_prefill": True}) == 0
    assert decoder.decode(random_prompt(60, "other"), params) == 0
    assert decoder.decode(prompt, params | {"do_remote_decode": True}) == 0
    assert decoder.failures() == {"miss no_ticket": 1, "miss other_prompt": 1, "miss role": 1}


def test_an_engine_with_a_store_refuses_a_ticket_from_after_another_reset(rig):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN, store=True)
    assert prefiller.scheduler.reset_prefix_cache(reset_connector=True)
    prompt = random_prompt(60, "resets")
    assert decoder.decode(prompt, prefiller.prefill(prompt)) == 0
    assert decoder.failures() == {"miss other_model": 1}
    prefiller.drain()


def test_engines_whose_caches_are_full_of_each_others_leases_give_up_their_claims(rig):
    engines = [rig(with_blocks(PLAIN, 40), timeout=0.3) for _ in range(2)]
    prompts = [random_prompt(400, seed) for seed in ("first", "second")]
    first_params = engines[0].prefill(prompts[0])
    second_params = engines[1].prefill(prompts[1])
    requests = [
        engines[0].submit(prompts[1], **second_params),
        engines[1].submit(prompts[0], **first_params),
    ]

    def all_finished():
        for engine in engines:
            engine.step()
        return all(request.is_finished() for request in requests)

    until(all_finished)
    assert any("miss no_room" in engine.failures() for engine in engines)
    for engine in engines:
        engine.drain()


def test_a_request_that_takes_the_id_of_a_leased_one_gets_no_ticket(rig):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    prompt = random_prompt(60, "first")
    first = prefiller.submit(prompt, 1, request_id="same", do_remote_decode=True)
    params = prefiller.run(first).params
    second = prefiller.submit(prompt[::-1], 1, request_id="same", do_remote_decode=True)
    assert prefiller.run(second).params is None
    assert decoder.decode(prompt, params) == 59
    prefiller.drain()


@each_transport
@since("0.33")
def test_sleep_and_wake_with_other_memory(rig, backend):
    prefiller = rig(PLAIN, backend=backend)
    decoder = rig(PLAIN, backend=backend)
    for seed, sleeper in enumerate([None, prefiller, decoder]):
        if sleeper:
            sleeper.clear_prefix_cache()
            sleeper.worker.sleep_and_wake()
            sleeper.core._set_kv_connector_handshake_metadata()
        prompt = random_prompt(70, seed)
        assert decoder.decode(prompt, prefiller.prefill(prompt)) == 69


def test_a_reset_can_preempt_a_prefiller_that_is_still_sampling(rig):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    prompt = random_prompt(60, "reset")
    request = prefiller.submit(prompt, 20, do_remote_decode=True)
    prefiller.step()
    prefiller.step()
    assert prefiller.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert decoder.decode(prompt, prefiller.run(request).params) == 59


def test_a_prompt_that_vllm_rewinds_completes_its_offer_again(rig, monkeypatch):
    """A worker waits for its drafter only in a step that completes an offer."""
    completed = []
    plan_step = Scheduler.plan_step

    def record(*args):
        planned = plan_step(*args)
        completed.append(planned.completes_offer)
        return planned

    monkeypatch.setattr(Scheduler, "plan_step", record)
    prefiller = rig(PLAIN)
    request = prefiller.submit(random_prompt(60, "rewound"), 5, do_remote_decode=True)
    prefiller.step()
    prefiller.step()
    request.num_computed_tokens = 32  # vLLM does this after another connector's load has failed.
    prefiller.step()
    assert completed == [True, False, True]

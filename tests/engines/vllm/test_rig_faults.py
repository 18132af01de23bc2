"""Aborts, preemption and backlogs under vLLM's real scheduler, a step at a time."""

import threading
import time
from dataclasses import replace

import pytest

from kvconn.handoff.session import Source
from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN

EACH = pytest.mark.parametrize("backend", ["shm", "tcp"])


def sized(kind, blocks, **more):
    sizes = {"num_gpu_blocks_override": blocks, "max_model_len": 600}
    return replace(kind, arguments=kind.arguments | sizes | more)


def abort(engine, request):
    engine.core.abort_requests([request.request_id])


@pytest.fixture
def gate(monkeypatch):
    """Loads wait for it, and then write."""
    gate, read = threading.Event(), Source.read
    monkeypatch.setattr(Source, "read", lambda *args: gate.wait(20) and read(*args))
    yield gate
    gate.set()


@EACH
def test_a_late_write_for_an_aborted_request_lands_in_no_others_blocks(rig, gate, backend):
    prefiller, decoder = rig(PLAIN, backend=backend), rig(sized(PLAIN, 40), backend=backend)
    prompt = random_prompt(400, "aborted")
    request = decoder.submit(prompt, **prefiller.prefill(prompt))
    until(lambda: decoder.step() or request.status.name == "WAITING_FOR_REMOTE_KVS")
    abort(decoder, request)
    other = decoder.submit(random_prompt(500, "next"), 40)  # it needs the same blocks
    for _ in range(20):
        decoder.step()
    assert not other.num_output_tokens
    gate.set()
    decoder.run(other)
    decoder.drain(), prefiller.drain()


@pytest.mark.parametrize(
    "way", [{"backend": "shm"}, {"backend": "tcp"}, {"backend": "store", "store": True}]
)
@pytest.mark.parametrize("name", ["window", "linear"])
def test_a_hundred_aborts_at_every_stage_leave_nothing(rig, name, way):
    prefiller, decoder = rig(KINDS[name], **way), rig(KINDS[name], **way)
    for i in range(100):
        prompt = random_prompt(40 + i % 2 * 300, i)
        if i % 4 == 3:
            prompt *= 4 if name == "linear" else 1  # so that it has not ended
            engine, request = prefiller, prefiller.submit(prompt, 9, do_remote_decode=True)
        else:
            engine, request = decoder, decoder.submit(prompt, **prefiller.prefill(prompt))
        for _ in range(i % 5):
            engine.step()
        abort(engine, request)
    began = time.monotonic()
    decoder.drain(), prefiller.drain()
    assert time.monotonic() - began < 5  # and a lease lasts 30
    prompt = random_prompt(99, "after")
    assert decoder.decode(prompt, prefiller.prefill(prompt)) == 98


@pytest.mark.parametrize("name", ["window", "linear"])
def test_preemption_on_both_sides(rig, name):
    blocks = {"window": 100, "linear": 26}[name]
    prefiller, decoder = (
        rig(sized(KINDS[name], blocks, scheduler_reserve_full_isl=False)) for _ in "pd"
    )
    prompts = [random_prompt(100, i) for i in range(6)]
    for prompt in prompts[:3]:
        prefiller.submit(prompt[::-1], 300)
    requests = [decoder.submit(prompt, 200, **prefiller.prefill(prompt)) for prompt in prompts[:2]]
    others = [*prefiller.scheduler.requests.values()]
    for prompt in prompts[2:]:
        for _ in range(40):
            decoder.step(), prefiller.step()
        requests.append(decoder.submit(prompt, 200, **prefiller.prefill(prompt)))
    decoder.drain(), prefiller.drain()
    assert all(request.num_output_tokens == 200 for request in requests)
    assert any(r.num_preemptions for r in requests) and any(r.num_preemptions for r in others)
    assert decoder.worker.loads >= 2


@EACH
def test_a_backed_up_decoder_keeps_its_lease_and_an_absent_one_loses_it(rig, backend):
    prefiller, decoder = rig(PLAIN, backend=backend, lease=1), rig(PLAIN, backend=backend)
    kept, lost = random_prompt(50, "kept"), random_prompt(50, "lost")
    request, late = decoder.submit(kept, **prefiller.prefill(kept)), prefiller.prefill(lost)
    time.sleep(2.5)
    prefiller.step()
    assert decoder.run(request)[1] == 49
    assert decoder.decode(lost, late) == 0
    prefiller.drain()


@EACH
def test_a_load_that_fails_is_recomputed_and_leaves_nothing_in_the_cache(rig, gate, backend):
    prefiller = rig(KINDS["window"], backend=backend)
    decoder = rig(KINDS["window"], backend=backend, policy="recompute")
    request = decoder.submit(prompt := random_prompt(300, "failed"), **prefiller.prefill(prompt))
    until(lambda: decoder.step() or request.status.name == "WAITING_FOR_REMOTE_KVS")
    prefiller.worker.connector.unregister_kv_caches()
    gate.set()
    decoder.drain()
    assert decoder.worker.load_errors == [request.request_id] and request.num_output_tokens == 3
    decoder.decode([*prompt, 5])


@EACH
def test_sleep_and_wake_with_other_memory(rig, backend):
    engines = prefiller, decoder = rig(PLAIN, backend=backend), rig(PLAIN, backend=backend)
    for sleeper in None, *engines:
        if sleeper:
            sleeper.forget()
            sleeper.worker.sleep_and_wake()
            sleeper.core._set_kv_connector_handshake_metadata()
        prompt = random_prompt(70, id(sleeper))
        assert decoder.decode(prompt, prefiller.prefill(prompt)) == 69


def test_a_reset_can_preempt_a_prefiller_that_is_still_sampling(rig):
    prefiller, decoder, prompt = rig(PLAIN), rig(PLAIN), random_prompt(60, "reset")
    request = prefiller.submit(prompt, 20, do_remote_decode=True)
    prefiller.step(), prefiller.step()
    assert prefiller.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert decoder.decode(prompt, prefiller.run(request)[0]) == 59

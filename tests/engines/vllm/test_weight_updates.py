"""Weights that change while an engine runs, under vLLM's real scheduler.

The rig's KV depends on its weights, and each step checks all the KV that it attends. So stale KV
fails a test wherever it is used.
"""

import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm")

from vllm.device_allocator import AllocationData
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import RequestStatus

from kvconn.engines.requests import Phase
from kvconn.engines.vllm.causality import find_reach
from tests.helpers.models import make_model, random_prompt
from tests.helpers.peers import until
from tests.helpers.vllm.fleets import Fleet, settle
from tests.helpers.vllm.pairs import Pair
from tests.helpers.vllm.rig import STEP_TOKENS
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN
from tests.helpers.vllm.servers import cpu_only

PROMPT = random_prompt(600, "weights")
STORED = 592  # What a store keeps of it.
PREFILL = {"do_remote_decode": True}
NO_CHECKSUMS = replace(PLAIN, arguments={"offload_group_size": 2})


def hand_off(prefiller, decoder, seed):
    """Return how many of a new prompt's 60 tokens the decoder loaded."""
    prompt = random_prompt(60, seed)
    return decoder.decode(prompt, prefiller.prefill(prompt))


def by_a_call(engine):
    engine.update_weights(1)


def by_a_call_and_a_plain_reset(engine):
    engine.update_weights(1)
    engine.clear_prefix_cache()


def by_a_call_after_a_reset(engine):
    engine.clear_prefix_cache()
    engine.update_weights(1)


def by_a_call_that_fails_half_way(engine):
    def update(worker):
        worker.get_model().set_version(1)
        raise OSError

    with pytest.raises(OSError):
        engine.core.collective_rpc(update)


def by_a_direct_write_and_a_plain_reset(engine):
    engine.worker.model.set_version(1)
    engine.clear_prefix_cache()


def by_a_sleep_that_drops_them(engine):
    if "reset_connector" not in inspect.signature(engine.core.sleep).parameters:
        pytest.skip("in this vLLM, a sleep always resets the connector too")
    engine.core.sleep(level=2, reset_connector=False)
    model = engine.worker.model
    engine.worker.model = None  # Nothing may read the weights of a sleeping engine.
    engine.abort(engine.submit([1, 2, 3]))
    engine.step()
    model.set_version(1)
    engine.worker.model = model
    engine.core.wake_up()


@contextmanager
def weights_unmapped(engine):
    """Leave vLLM's GPU allocator as a sleep does. To read the weights now would crash a GPU."""
    weights = AllocationData(None, "weights", is_asleep=True)
    allocator = SimpleNamespace(pointer_to_data={0: weights})
    # The real module cannot be imported without a GPU's driver.
    module = SimpleNamespace(CuMemAllocator=SimpleNamespace(instance=allocator))
    with (
        mock.patch.dict(sys.modules, {"vllm.device_allocator.cumem": module}),
        mock.patch.object(engine.worker, "get_model", lambda: pytest.fail("they were read")),
    ):
        yield


def by_a_sleep_of_the_workers_alone(engine):
    engine.core.collective_rpc("sleep", kwargs={"level": 2})
    with weights_unmapped(engine):
        assert engine.core.reset_prefix_cache()
    engine.worker.model.set_version(1)
    engine.core.collective_rpc("wake_up")


def by_an_extension_that_sleeps_and_wakes(engine):
    engine.core.collective_rpc("release_memory")
    with weights_unmapped(engine):
        assert engine.core.reset_prefix_cache()
    engine.update_weights(1)


def by_a_direct_write_and_a_new_version(engine):
    engine.worker.model.set_version(1)
    engine.core.set_weight_version("step 1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "update",
    [
        by_a_call,
        by_a_call_and_a_plain_reset,
        by_a_call_after_a_reset,
        by_a_call_that_fails_half_way,
        by_a_direct_write_and_a_plain_reset,
        by_a_sleep_that_drops_them,
        by_an_extension_that_sleeps_and_wakes,
        by_a_direct_write_and_a_new_version,
        by_a_sleep_of_the_workers_alone,
    ],
)
def test_old_and_new_weights_share_nothing_through_a_store(rig, update, caplog):
    updated = rig(PLAIN, store=True)
    other = rig(PLAIN, store=True)
    updated.decode(PROMPT)
    updated.drain()
    update(updated)
    new_prompt = random_prompt(600, "new")
    assert updated.decode(PROMPT) == 0
    assert updated.decode(new_prompt) == 0
    updated.clear_prefix_cache()
    assert updated.decode(PROMPT) == STORED
    assert other.decode(new_prompt) == 0
    assert other.decode(PROMPT) == STORED
    assert caplog.text.count("the weights have changed") == 1
    assert "cannot read the weights" not in caplog.text


def test_calls_that_change_nothing_cost_no_sharing(rig):
    first = rig(PLAIN, store=True)
    second = rig(PLAIN, store=True)
    first.update_weights(0)
    first.decode(PROMPT)
    first.clear_prefix_cache()
    assert second.decode(PROMPT) == STORED
    assert hand_off(first, second, "unchanged") == 59


def test_steps_read_no_weights(rig):
    engine = rig(PLAIN, store=True)
    engine.worker.get_model = lambda: pytest.fail("the weights were read")
    engine.core.collective_rpc("check_health")
    engine.decode(PROMPT)


@pytest.mark.parametrize("backend", ["shm", "store"])
def test_a_hand_off_needs_the_same_weights_on_both_sides(rig, backend):
    prefiller = rig(PLAIN, backend=backend, store=backend == "store")
    decoder = rig(PLAIN, backend=backend, store=backend == "store")
    updates = [(prefiller, 1, 0), (decoder, 2, 0), (decoder, 1, 59), (decoder, 0, 0)]
    for step, (engine, version, loaded) in enumerate([*updates, (prefiller, 0, 59)]):
        engine.update_weights(version)
        assert hand_off(prefiller, decoder, step) == loaded
        decoder.drain()
        prefiller.drain()
    assert decoder.failures() == {"miss other_model": 3}


@pytest.mark.parametrize("backend", ["shm", "store"])
def test_a_client_cannot_pass_a_ticket_off_as_one_for_other_weights(rig, backend):
    prefiller = rig(PLAIN, backend=backend, store=backend == "store")
    decoder = rig(PLAIN, backend=backend, store=backend == "store")
    prefiller.update_weights(1)
    params = prefiller.prefill(PROMPT)
    del params["kvconn_weights"]
    assert decoder.decode(PROMPT, params) == 0


def test_a_weight_version_stands_for_weights_that_have_no_checksum(rig):
    def unreadable(worker):
        worker.get_model().extra = torch.nn.Parameter(torch.empty(9, device="meta"))

    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    for engine in prefiller, decoder:
        engine.core.collective_rpc(unreadable)
    assert hand_off(prefiller, decoder, "unknown") == 0
    for engine in prefiller, decoder:
        engine.core.set_weight_version("step 5")
    assert hand_off(prefiller, decoder, "named") == 59
    prefiller.update_weights(1)
    assert hand_off(prefiller, decoder, "the name is out of date") == 0


def test_weights_that_move_by_themselves_change_only_with_a_call(rig):
    engine = rig(NO_CHECKSUMS, store=True)
    engine.decode(PROMPT)
    engine.worker.model.weight.data[1:] = 0
    engine.clear_prefix_cache()
    assert engine.decode(PROMPT) == STORED
    engine.update_weights(1)
    assert engine.decode(PROMPT) == 0


@pytest.mark.parametrize(
    "method",
    ["checkpoint_prepare", "checkpoint_restore", "get_model_inspection"],
)
def test_vllms_own_calls_are_no_update_even_without_checksums(rig, method):
    prefiller = rig(NO_CHECKSUMS)
    prefiller.core.collective_rpc(method)
    assert hand_off(prefiller, rig(PLAIN), method) == 59


def test_the_start_of_a_second_kvconn_in_the_engine_is_no_update(rig):
    prefiller = rig(NO_CHECKSUMS)
    find_reach(prefiller.core, prefiller.core.vllm_config)
    assert hand_off(prefiller, rig(PLAIN), "second") == 59


def test_one_version_serves_where_only_one_engine_can_tell_that_nothing_changed(rig):
    prefiller = rig(NO_CHECKSUMS)
    decoder = rig(PLAIN)
    for engine in prefiller, decoder:
        engine.update_weights(0)
        engine.core.set_weight_version("step 0")
    assert hand_off(prefiller, decoder, "first weights") == 59


def test_a_version_outlasts_a_later_call_that_changes_nothing(rig):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    for engine in prefiller, decoder:
        engine.update_weights(1)
        engine.core.set_weight_version("step 1")
    prefiller.update_weights(1)
    assert hand_off(prefiller, decoder, "later call") == 59


def test_a_version_without_an_update_costs_no_sharing(rig):
    prefiller = rig(PLAIN)
    prefiller.core.set_weight_version("a label")
    assert hand_off(prefiller, rig(PLAIN), "label") == 59


def test_engines_that_are_sent_their_weights_share_under_a_namespace(rig):
    sent_later = replace(PLAIN, arguments={"weight_transfer_config": {"backend": "nccl"}})
    engines = [rig(sent_later, store=True, store_namespace="run") for _ in range(3)]
    loaded = []
    for engine, version in zip(engines, (1, 1, 2), strict=True):
        engine.update_weights(version)
        loaded.append(engine.decode(PROMPT))
        engine.drain()
    assert loaded == [0, STORED, 0]


@pytest.mark.parametrize(
    "name",
    ["window", *(pytest.param(name, marks=pytest.mark.slow) for name in KINDS if name != "window")],
)
def test_a_prefill_that_spans_an_update_is_neither_offered_nor_saved_nor_reused(rig, name):
    engine = rig(KINDS[name], store=True)
    prompt = random_prompt(3 * STEP_TOKENS, name)
    spanning = engine.submit(prompt, 40, do_remote_decode=True)
    until(lambda: engine.step() is not None and spanning.num_computed_tokens)
    engine.update_weights(1)
    assert engine.run(spanning).params is None
    engine.drain()
    # This one caches the first blocks again, so that the next could go on to any stale ones.
    assert engine.decode(prompt[: STEP_TOKENS + 100]) == 0
    engine.drain()
    engine.decode(prompt)
    engine.drain()


def test_a_prefill_that_a_reset_starts_again_is_offered(rig):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    request = prefiller.submit(PROMPT, 1, do_remote_decode=True)
    prefiller.step()
    for engine in prefiller, decoder:
        engine.update_weights(1)
        assert engine.core.reset_prefix_cache(reset_running_requests=True)
    assert decoder.decode(PROMPT, prefiller.run(request).params) == 599


def test_a_ticket_from_before_an_update_serves_only_the_old_weights(rig):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    prompts = [random_prompt(60, seed) for seed in ("old", "new")]
    tickets = [prefiller.prefill(prompt) for prompt in prompts]
    prefiller.update_weights(1)
    prefiller.step()
    assert decoder.decode(prompts[0], tickets[0]) == 59
    decoder.update_weights(1)
    assert decoder.decode(prompts[1], tickets[1]) == 0
    prefiller.drain()


@pytest.mark.slow
@pytest.mark.parametrize("phase", [Phase.WAITING, Phase.LOADING, Phase.LOAD_ENDED])
@pytest.mark.parametrize("backend", ["shm", "store"])
def test_a_load_of_the_old_weights_kv_is_not_used(rig, backend, phase):
    prefiller = rig(PLAIN, backend=backend, store=backend == "store")
    decoder = rig(PLAIN, backend=backend, store=backend == "store")
    request = decoder.submit(PROMPT, **prefiller.prefill(PROMPT))
    connector = decoder.worker.connector
    report = connector.get_transfer_results
    if phase is Phase.LOADING:
        nothing = SimpleNamespace(finished_recving=set(), failed_recving=set())
        connector.get_transfer_results = lambda _: nothing
    while request.request_id not in decoder.request_table.in_phase(phase):
        decoder.step()
    decoder.update_weights(1)
    decoder.step()
    connector.get_transfer_results = report
    decoder.drain()
    prefiller.drain()
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    decoder.decode(PROMPT)  # This attends to what the request left in the prefix cache.


def test_an_image_that_the_old_weights_encoded_is_not_shared(rig):
    engine = rig(PLAIN)
    cached = engine.scheduler.encoder_cache_manager.cached
    cached["a" * 64] = set()
    engine.update_weights(1)

    def is_shared(digit):
        place = PlaceholderRange(offset=1, length=4)
        image = MultiModalFeatureSpec(None, "image", digit * 64, place)
        request = engine.submit(PROMPT, inputs={"mm_features": [image]})
        return not engine.request_table.get(request.request_id).prompt.unshared

    assert not is_shared("a")
    assert is_shared("b")
    engine.core.reset_encoder_cache()
    assert is_shared("a")


@pytest.mark.engine
@cpu_only
def test_real_engines_of_one_and_two_ranks_see_a_reload(tmp_path):
    with Fleet("file", "llama", tmp_path) as fleet:
        updated = make_model("llama", tmp_path / "updated", seed=1)
        pair = fleet.pair(fleet.start("one", "kv_both"), fleet.start("two", "kv_both", "-tp=2"))
        one, two = pair.prefiller, pair.decoder

        def reload(engine, folder):
            arguments = {"weights_path": str(tmp_path / folder)}
            engine.call("/collective_rpc", {"method": "reload_weights", "kwargs": arguments})

        fleet.ask(one, PROMPT, 0)
        reload(two, "model")  # These are the weights that it has.
        Pair(fleet.reference, two, two).decode(PROMPT, None, STORED)

        reload(one, "updated")
        settle(one)
        fleet.ask(one, PROMPT, 0, updated)
        pair.hand_off(random_prompt(60, "other weights"), loads=0)

        # This engine gets no reset. It has the prompt in its own cache, and a request under way.
        with ThreadPoolExecutor() as pool:
            spanning = pool.submit(two.complete, PROMPT, 200, kv_transfer_params=PREFILL)
            until(two.holds_blocks)
            reload(two, "updated")
            assert spanning.result()["kv_transfer_params"] is None
        fleet.ask(two, PROMPT, 0, updated)
        Pair(updated, one, two).hand_off(random_prompt(60, "one to two"))
        Pair(updated, two, one).hand_off(random_prompt(60, "two to one"))

        for engine in one, two:
            engine.call("/update_weight_version", {"new_version": "step 1"})
        Pair(updated, one, two).hand_off(random_prompt(60, "named"))

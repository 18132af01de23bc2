"""Saves of generated tokens under vLLM's real scheduler.

Each step checks every byte that it attends, so a next turn that loads wrong KV fails its test.
"""

import logging
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm")

import torch
from vllm.config import KVEventsConfig, ModelConfig, VllmConfig
from vllm.distributed.kv_events import MEDIUM_STORAGE
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash
from vllm.v1.request import Request, RequestStatus

from kvconn.engines.vllm import causality, compat
from kvconn.store.writer import StoreWriter
from tests.helpers.models import random_prompt, write_adapter
from tests.helpers.store.engines import entry_files
from tests.helpers.vllm.answering import AnsweringRig
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN

PROMPT = random_prompt(200, "first turn")
PROMPT_STORED = 192
QUESTION = random_prompt(30, "second turn")
STOP = 5
DRAFTS = "eagle", "eagle-window", "eagle-linear"
REBUILT = "v4-replay", "v4-ring"  # vLLM rebuilds their windows, from the end of a block.
# vLLM keeps no copy of the first one's state, and too little of the second one's window.
REUSABLE = [name for name in KINDS if name not in ("linear-uncached", "dflash")]
MAIN_KINDS = "window", "linear", "eagle"

overlap = pytest.mark.parametrize("overlaps", [False, True], ids=["sync", "async"])


def cases(names, *more_arguments):
    return [pytest.param(name, *more_arguments, marks=pytest.mark.slow) for name in names]


@pytest.fixture
def engine(rig):
    """Return a function that starts an engine. `arguments` are vLLM's, and `options` kvconn's."""

    def start(kind=PLAIN, overlaps=True, arguments=None, store=True, **options):
        arguments = kind.arguments | {"async_scheduling": overlaps} | (arguments or {})
        return rig(replace(kind, arguments=arguments), store, AnsweringRig, **options)

    return start


@pytest.fixture
def saves_may_run(monkeypatch):
    """Return an event that every save waits for, before it reads the cache."""
    event = threading.Event()
    write = StoreWriter.write

    def write_later(*args):
        assert event.wait(60)
        return write(*args)

    monkeypatch.setattr(StoreWriter, "write", write_later)
    yield event
    event.set()


@pytest.fixture
def written(saves_may_run, monkeypatch):
    """Return a list of the request of each save, in the order in which their turns come."""
    written = []
    write = StoreWriter.write

    def note_and_write(writer, save, drop_at):
        written.append(save.request_id)
        return write(writer, save, drop_at)

    monkeypatch.setattr(StoreWriter, "write", note_and_write)
    return written


def generate(engine, request, tokens):
    """Step until the request has at least this many tokens of its answer."""
    for _ in range(10_000):
        if request.num_output_tokens >= tokens:
            return
        engine.step()
    raise TimeoutError


def answer(engine, tokens, prompt=PROMPT, inputs=None, **params):
    """Run a first turn and all of its saves, and return the prompt with its answer."""
    request = engine.submit(prompt, tokens, inputs=inputs, **params)
    engine.run(request)
    engine.drain()
    return list(request.all_token_ids)


def next_turn(engine, history, inputs=None):
    """Return how many tokens the next turn loads."""
    loaded = engine.run(engine.submit([*history, *QUESTION], inputs=inputs)).loaded_tokens
    engine.clear_prefix_cache()
    return loaded


def preempt(engine, request):
    engine.finish_saves()
    engine.scheduler.running.remove(request)
    engine.scheduler._preempt_request(request, 0.0)


def keeps_last_state(name):
    """Return the arguments with which vLLM keeps a copy of a generated recurrent state."""
    needs_flag = "linear" in name and compat.older_than("0.35")
    return {"prefix_cache_retention_interval": None} if needs_flag else {}


@pytest.mark.parametrize(("name", "overlaps"), cases(REUSABLE, True) + cases(MAIN_KINDS, False))
def test_the_next_turn_loads_the_answer_on_another_engine(engine, name, overlaps):
    first = engine(KINDS[name], overlaps, keeps_last_state(name))
    second = engine(KINDS[name], overlaps, keeps_last_state(name))
    history = answer(first, 330)  # 529 positions have KV.
    expected = 512 if name in REBUILT else 528
    assert next_turn(second, history) == expected
    assert name not in DRAFTS or (first.worker.accepted_drafts and first.worker.rejected_drafts)


@pytest.mark.parametrize(("tokens", "loaded"), [(15, 192), (16, 208), (56, 240), (57, 256)])
@overlap
def test_the_last_token_has_no_kv_and_a_short_answer_is_not_saved(engine, overlaps, tokens, loaded):
    assert next_turn(engine(), answer(engine(overlaps=overlaps), tokens)) == loaded


@pytest.mark.parametrize("name", ["plain", "eagle"])
@overlap
def test_a_stop_token_ends_what_is_saved_wherever_it_comes_in_a_step(engine, name, overlaps):
    kind = KINDS.get(name, PLAIN)
    first = engine(kind, overlaps)
    second = engine(kind)
    for position in range(221, 227):
        first.worker.script = {position: STOP}
        inputs = {"sampling": {"stop_token_ids": [STOP]}}
        history = answer(first, 100, random_prompt(200, position), inputs)
        assert len(history) == position + 1
        assert next_turn(second, history) == position // 16 * 16


@overlap
def test_chunks_are_saved_as_drafts_are_accepted(engine, overlaps):
    """Each answer crosses a chunk's end at another place among a step's drafts."""
    first = engine(KINDS["eagle"], overlaps)
    second = engine(KINDS["eagle"])
    requests = [first.submit(random_prompt(230 + i, "drafts"), 1000) for i in range(8)]
    for request in requests:
        generate(first, request, 45)
    first.finish_saves()
    for request in requests:
        assert not request.is_finished()
        assert next_turn(second, request.all_token_ids) >= 256


def test_a_large_batch_has_its_chunks_saved_within_a_few_steps(engine, monkeypatch):
    monkeypatch.setattr("kvconn.engines.vllm.answers.REQUESTS_PER_STEP", 1)
    first = engine()
    second = engine()
    requests = [first.submit(random_prompt(230, number), 1000) for number in range(4)]
    generate(first, requests[-1], 26 + 2 * len(requests))
    first.finish_saves()
    for request in requests:
        assert next_turn(second, request.all_token_ids) == 256


def test_a_drafter_that_reads_far_ahead_has_its_last_positions_left_out(engine, monkeypatch):
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", 3)
    first = engine(KINDS["eagle"])
    second = engine(KINDS["eagle"])
    assert next_turn(second, answer(first, 26)) == 208
    assert next_turn(second, answer(first, 27, PROMPT[::-1])) == 224


def test_an_aborted_answer_is_loaded_without_its_stop_string(engine):
    first = engine()
    request = first.submit(PROMPT, 1000)
    generate(first, request, 43)
    first.abort(request)
    first.drain()
    assert next_turn(engine(), request.all_token_ids[:-6]) == 224


def test_a_window_that_vllm_has_freed_gets_no_checkpoint(engine):
    history = answer(engine(KINDS["window"]), 40, PROMPT[:193])
    assert next_turn(engine(KINDS["window"]), history) == 192


def test_each_sample_of_a_prompt_has_its_own_answer(engine):
    first = engine()
    second = engine()
    samples = [first.submit(PROMPT, 100, f"{number}_call") for number in range(3)]
    first.drain()
    assert len({tuple(sample.all_token_ids) for sample in samples}) == 3
    assert [next_turn(second, sample.all_token_ids) for sample in samples] == [288] * 3


@pytest.mark.parametrize("name", cases(["plain", *MAIN_KINDS]))
@pytest.mark.parametrize("route", ["direct", "prefiller without a store", "through the store"])
def test_a_decoder_saves_the_answer_to_a_prompt_that_was_handed_off(engine, name, route):
    kind = KINDS.get(name, PLAIN)
    backend = "store" if route == "through the store" else "auto"
    has_store = route != "prefiller without a store"
    prefiller = engine(kind, store=has_store, backend=backend, first_token=True)
    decoder = engine(kind, arguments=keeps_last_state(name), first_token=True)
    history = answer(decoder, 90, **prefiller.prefill(PROMPT))
    assert decoder.worker.good_loads == 1
    assert bool(decoder.first_tokens().get("emitted")) == (backend == "auto" and name != "linear")
    assert next_turn(engine(kind), history) == 288
    prefiller.drain()


def test_a_decoder_does_not_read_again_what_its_prefiller_stored(engine, monkeypatch):
    prefiller = engine()
    decoder = engine()
    prompt = random_prompt(600, "stored")
    params = prefiller.prefill(prompt)
    prefiller.finish_saves()
    request = decoder.submit(prompt, 40, **params)
    generate(decoder, request, 12)
    prefixes = decoder.scheduler.connector._scheduler.prefixes
    assert prefixes.grant(request.request_id).tokens == 592
    starts = []
    monkeypatch.setattr(StoreWriter, "write", lambda _, save, at: starts.append(save.start) or 0)
    decoder.drain()
    assert starts == [512]


@pytest.mark.parametrize("name", cases(["plain", *MAIN_KINDS]))
def test_an_answer_is_saved_whole_across_a_preemption(engine, name):
    kind = KINDS.get(name, PLAIN)
    first = engine(kind, arguments=keeps_last_state(name))
    request = first.submit(PROMPT, 330)
    generate(first, request, 100)
    preempt(first, request)
    first.drain()
    assert next_turn(engine(kind), request.all_token_ids) == 528


def test_an_abort_saves_nothing_that_is_yet_to_be_computed_again(engine):
    first = engine(overlaps=False, arguments={"enable_prefix_caching": False})
    request = first.submit(PROMPT, 1000)
    generate(first, request, 360)
    preempt(first, request)
    while request.num_computed_tokens <= len(PROMPT):
        first.step()
    assert request.num_computed_tokens == 512  # It has loaded 192 tokens, and run one step.
    first.abort(request)
    first.drain()
    assert next_turn(engine(), request.all_token_ids) == 512


def test_an_abort_saves_nothing_that_another_connector_is_still_loading(engine):
    """vLLM counts the tokens of a load as computed from the load's start."""
    first = engine(overlaps=False, arguments={"enable_prefix_caching": False})
    request = first.submit(PROMPT, 1000)
    generate(first, request, 50)
    preempt(first, request)
    connector = first.scheduler.connector
    ask = connector.get_num_new_matched_tokens
    allocated = connector.update_state_after_alloc
    # A MultiConnector asks every child, and tells those that lose of no tokens.
    connector.get_num_new_matched_tokens = lambda *args: (ask(*args)[0] and 240, True)
    connector.update_state_after_alloc = lambda request, blocks, _: allocated(request, blocks, 0)
    connector.get_external_cache_hit_sources = lambda *_: {}
    while request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
        first.step()
    first.abort(request)
    first.finish_saves()
    assert next_turn(engine(), request.all_token_ids) == PROMPT_STORED


def test_the_last_save_keeps_its_blocks_from_the_next_request(engine, saves_may_run):
    first = engine(arguments={"num_gpu_blocks_override": 40, "max_model_len": 600}, timeout=60)
    request = first.submit(PROMPT, 50)
    first.run(request)
    for seed in range(3):  # Together these write to every block that is free.
        first.run(first.submit(random_prompt(300, seed), 1))
    saves_may_run.set()
    first.drain()
    assert next_turn(engine(), request.all_token_ids) == 240


def test_answers_that_wait_for_the_store_crowd_out_no_prompt(engine, saves_may_run, written):
    """Eight answers would hold 136 of the 200 blocks, and a quarter is all that they may."""
    first = engine(arguments={"num_gpu_blocks_override": 200}, timeout=60)
    requests = [first.submit(random_prompt(10, seed), 270) for seed in range(8)]
    while not all(request.is_finished() for request in requests):
        first.step()
    assert 0 < first.scheduler.get_kv_cache_usage() <= 0.26
    first.run(first.submit(PROMPT, 1, "prompt"))
    saves_may_run.set()
    first.drain()
    assert written.index("prompt") == 1  # It goes ahead of all but the one that had begun.
    assert next_turn(engine(), PROMPT) == PROMPT_STORED


def test_an_answer_waits_behind_prompts_only_until_its_timeout(
    engine, saves_may_run, written, monkeypatch
):
    """Otherwise it would hold its blocks for as long as prompts kept the store busy."""
    first = engine(timeout=60)
    first.run(first.submit(PROMPT, 1, "running"))
    first.run(first.submit(PROMPT[:10], 30, "answer"))
    first.run(first.submit(PROMPT[::-1], 1, "prompt"))
    a_minute_later = SimpleNamespace(monotonic=lambda: time.monotonic() + 60)
    monkeypatch.setattr("kvconn.store.tasks.time", a_minute_later)
    saves_may_run.set()
    first.drain()
    assert written == ["running", "answer", "prompt"]


def test_chunks_that_were_put_off_are_saved_later(engine, saves_may_run):
    first = engine(arguments={"num_gpu_blocks_override": 128, "max_model_len": 600}, timeout=60)
    requests = [first.submit(random_prompt(10, seed), 400) for seed in range(4)]
    generate(first, requests[-1], 255)
    assert first.saves.answer_blocks == 16  # One chunk fills an eighth of the cache.
    saves_may_run.set()
    for _ in requests:
        first.finish_saves()
        generate(first, requests[-1], requests[-1].num_output_tokens + 2)
    second = engine()
    assert [next_turn(second, request.all_token_ids) for request in requests] == [256] * 4


@pytest.mark.parametrize("handed_off", [False, True])
@pytest.mark.parametrize("change", ["update", "reset"])
def test_an_answer_that_outlives_its_weights_is_not_saved(engine, tmp_path, change, handed_off):
    first = engine()
    params = engine(store=False).prefill(PROMPT) if handed_off else {}
    request = first.submit(PROMPT, 100, **params)
    generate(first, request, 3)
    first.finish_saves()
    if change == "update":
        first.update_weights(1)
    else:
        first.scheduler.reset_connector_cache()
    stored = entry_files(tmp_path / "store")
    first.drain()
    assert request.num_output_tokens == 100
    assert len(entry_files(tmp_path / "store")) == len(stored)
    first.clear_prefix_cache()
    history = answer(first, 100, PROMPT[::-1])
    first.clear_prefix_cache()
    assert next_turn(first, history) == 288


@pytest.mark.parametrize("event", ["reset", "same id"])
def test_a_state_that_is_yet_to_be_saved_gives_way(engine, event):
    first = engine(KINDS["linear"], overlaps=False)
    request = first.submit(PROMPT, 90, "twice")
    first.run(request)
    if event == "reset":
        first.scheduler.reset_connector_cache()
    else:
        first.submit(random_prompt(400, "other"), 1, "twice")
    first.drain()
    second = engine(KINDS["linear"])
    assert next_turn(second, request.all_token_ids) == PROMPT_STORED
    assert next_turn(second, random_prompt(300, "other")) == 0


def test_an_answer_belongs_to_its_salt(engine):
    history = answer(engine(), 100, inputs={"cache_salt": "pepper"})
    second = engine()
    assert next_turn(second, history) == 0
    assert next_turn(second, history, {"cache_salt": "pepper"}) == 288


def test_an_answer_belongs_to_its_adapter_until_that_changes(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    write_adapter(tmp_path / "adapter", size=1)
    inputs = {"lora_request": LoRARequest("adapter", 1, str(tmp_path / "adapter"))}
    first = engine()
    second = engine()
    history = answer(first, 100, inputs=inputs)
    assert next_turn(second, history) == 0
    assert next_turn(second, history, inputs) == 288

    request = first.submit(PROMPT[::-1], 100, inputs=inputs)
    generate(first, request, 20)
    (tmp_path / "adapter").rename(tmp_path / "as it was")
    write_adapter(tmp_path / "adapter", size=2)
    first.drain()
    as_it_was = {"lora_request": LoRARequest("old", 2, str(tmp_path / "as it was"))}
    assert next_turn(second, request.all_token_ids, as_it_was) == PROMPT_STORED


@pytest.mark.parametrize("route", ["a call", "a request", "there and back"])
def test_an_answer_is_not_saved_once_its_adapter_is_replaced(engine, tmp_path, monkeypatch, route):
    """The workers go on with the new adapter, while the request still names the old one."""
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    old = str(write_adapter(tmp_path / "old", size=1))
    new = str(write_adapter(tmp_path / "new", size=2))

    def adapter(number, path, in_place=False):
        return {"lora_request": LoRARequest("policy", number, path, load_inplace=in_place)}

    first = engine()
    request = first.submit(PROMPT, 100, inputs=adapter(1, old, route == "a request"))
    bystander = first.submit(PROMPT[::-1], 100, inputs=adapter(2, old))
    generate(first, request, 20)
    if route == "a request":
        first.submit(random_prompt(200, "late"), 1, inputs=adapter(1, new, True))
    else:
        first.core.add_lora(adapter(1, new, True)["lora_request"])
    if route == "there and back":
        first.core.add_lora(adapter(1, old, True)["lora_request"])
    else:  # A request for the old adapter may have been on its way.
        first.submit(random_prompt(200, "late"), 1, inputs=adapter(1, old))
    first.drain()

    second = engine()
    assert next_turn(second, request.all_token_ids, adapter(1, old)) == PROMPT_STORED
    for late in adapter(1, old), adapter(2, new):
        assert next_turn(engine(), random_prompt(200, "late"), late) == 0
    assert next_turn(second, bystander.all_token_ids, adapter(1, old)) == 288
    # A request that found the answer in vLLM's own cache would save it.
    again = first.submit(request.all_token_ids, 1, inputs=adapter(3, old))
    assert first.scheduler.kv_cache_manager.get_computed_blocks(again)[1] <= 224


def image(name, offset):
    place = PlaceholderRange(offset=offset, length=5)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, place, mm_hash=name)]}


def test_an_image_after_the_lookups_end_is_in_the_answers_keys(engine, monkeypatch):
    """This kind's lookup covers only whole blocks of 256 tokens."""
    monkeypatch.setattr(Request, "has_encoder_inputs", False)
    history = answer(engine(KINDS["v4-replay"]), 100, inputs=image("red", 190))
    second = engine(KINDS["v4-replay"])
    assert next_turn(second, history) == 0
    assert next_turn(second, history, image("blue", 190)) == 0
    assert next_turn(second, history, image("red", 190)) == 256


@pytest.mark.parametrize(
    "obstacle",
    ["option", "in process", "r-swa", "prefix-lm", "unknown input", "embeddings", "m-rope"],
)
def test_answers_that_are_not_saved(engine, monkeypatch, tmp_path, caplog, obstacle):
    caplog.set_level(logging.INFO, "kvconn")
    options = {}
    inputs = {}
    if obstacle == "option":
        options = {"store_answers": "off"}
    elif obstacle == "in process":
        options = {"own_process": False}
    elif obstacle == "r-swa":
        monkeypatch.setattr(ModelConfig, "rswa_window", 128)
    elif obstacle == "prefix-lm":
        monkeypatch.setattr(causality, "find_reach", lambda *_: causality.Reach.PROMPT)
    elif obstacle == "unknown input":
        inputs = {"extra_args": {"steering": 1}}
    elif obstacle == "embeddings":
        inputs = {"prompt_embeds": torch.ones(len(PROMPT), 4)}
    else:
        monkeypatch.setattr(Request, "has_encoder_inputs", False)
        monkeypatch.setattr(ModelConfig, "uses_mrope", True)
        inputs = image("red", 10)
    answer(engine(**options), 100, inputs=inputs)
    assert len(entry_files(tmp_path / "store")) == 2  # The prompt's chunk has two heads.
    is_logged = "generated tokens are not stored" in caplog.text
    assert is_logged == (obstacle in ("in process", "r-swa"))


def test_a_core_in_this_process_is_told_from_one_with_its_own(engine):
    assert not compat.has_own_process(engine().core)


def test_events_announce_an_answers_blocks(engine):
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    first = engine(arguments={"kv_events_config": events})
    published = []
    first.scheduler.kv_event_publisher.publish = lambda batch: published.extend(batch.events)
    request = first.submit(PROMPT, 100)
    first.drain()
    stored = [event for event in published if event.medium == MEDIUM_STORAGE]
    hashes = {block for event in stored for block in event.block_hashes}
    assert hashes == set(map(maybe_convert_block_hash, request.block_hashes[:18]))
    assert stored[-1].token_ids == request.all_token_ids[256:288]

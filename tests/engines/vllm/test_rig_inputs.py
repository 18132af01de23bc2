"""Which prompts vLLM's real scheduler hands off and stores, by their media and other inputs."""

import logging
import os
import threading
import time
from dataclasses import replace

import pytest

pytest.importorskip("vllm")

from vllm.config import ModelConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvconn.cache.identity import MEDIA
from tests.helpers.models import random_prompt, write_adapter
from tests.helpers.vllm import rig as rig_module
from tests.helpers.vllm.rig_kinds import KINDS, PLAIN

PROMPT = random_prompt(300, "inputs")
HANDED_OFF = 299
STORED = 288
RED = "content:" + "a" * 64
BLUE = "content:" + "b" * 64
NUMBERED = {"prefix_caching": False, "mm_processor_cache_gb": 0}
PRUNED = {"video_pruning_rate": 0.5}


@pytest.fixture
def engines(rig, monkeypatch, caplog):
    """Return a function that starts two engines, whose model takes media but has no encoder."""
    caplog.set_level(logging.INFO, "kvconn")
    make_config = rig_module._make_config
    monkeypatch.setattr(Request, "has_encoder_inputs", False)
    monkeypatch.setattr(ModelConfig, "is_multimodal_model", False)

    def start(store=False, prefix_caching=True, mrope=False, **flags):
        def make_multimodal_config(*arguments):
            config = make_config(*arguments)
            config.model_config.multimodal_config = MultiModalConfig(**flags)
            return config

        monkeypatch.setattr(rig_module, "_make_config", make_multimodal_config)
        monkeypatch.setattr(ModelConfig, "uses_mrope", mrope)
        kind = replace(PLAIN, arguments={"enable_prefix_caching": prefix_caching})
        return rig(kind, store), rig(kind, store)

    return start


@pytest.fixture
def with_processor(engines, rig, monkeypatch):
    """Return a function that starts an engine whose media processor has the given config.

    Without one, the engine's keys and tickets are those of the first release.
    """

    def start(config, kind=PLAIN, store=True, **options):
        fields = {f"{MEDIA}preprocessor_config.json": config} if config else {}
        monkeypatch.setattr("kvconn.engines.vllm.identity._file_fields", lambda _: fields)
        return rig(kind, store, **options)

    return start


def media(name, modality="image"):
    place = PlaceholderRange(offset=10, length=20)
    return {"mm_features": [MultiModalFeatureSpec(None, modality, name, place, mm_hash=name)]}


def hand_off(pair, prefilled=None, decoded=None):
    """Hand the prompt off with these inputs at each end, and return the tokens loaded."""
    prefiller, decoder = pair
    request = prefiller.submit(PROMPT, 1, inputs=prefilled, do_remote_decode=True)
    params = prefiller.run(request).params or {}
    request = decoder.submit(PROMPT, inputs=decoded or prefilled, **params)
    loaded = decoder.run(request).loaded_tokens
    for engine in decoder, prefiller:
        engine.clear_prefix_cache()
    return loaded


def reuse(pair, written=None, read=None, **writer_params):
    """Run the prompt on each engine in turn, and return the tokens that the second one loaded."""
    writer, reader = pair
    writer.run(writer.submit(PROMPT, inputs=written, **writer_params))
    writer.clear_prefix_cache()
    loaded = reader.run(reader.submit(PROMPT, inputs=read or written)).loaded_tokens
    reader.clear_prefix_cache()
    return loaded


def test_media_that_vllm_hashed_are_handed_off_and_a_miss_names_the_models_path(
    engines, caplog, tmp_path
):
    pair = engines()
    path_rule = f"only with engines that also call the model '{tmp_path}'"
    assert path_rule in caplog.text
    caplog.clear()
    assert hand_off(pair, media(RED)) == HANDED_OFF
    assert hand_off(pair, media(RED), media(BLUE)) == 0
    assert path_rule in caplog.text


@pytest.mark.parametrize("name", ["uuid:renderer0-mm-1-image-0", RED])
def test_media_that_vllm_numbers_are_not_handed_off(engines, caplog, name):
    """With options for the processor, vLLM hashes the number, which then looks like content."""
    pair = engines(**NUMBERED)
    start_up = caplog.text
    assert hand_off(pair, media(name)) == 0
    assert hand_off(pair) == HANDED_OFF
    assert "--mm-processor-cache-gb 0" in start_up


def test_an_engine_that_numbers_media_stores_only_text(engines):
    pair = engines(store=True, **NUMBERED)
    assert reuse(pair, media(RED)) == 0
    assert reuse(pair) == STORED


def test_a_decoder_that_numbers_media_ends_the_lease_at_once(engines):
    prefiller, _ = engines()
    decoder, _ = engines(**NUMBERED)
    assert hand_off((prefiller, decoder), media(RED)) == 0
    assert decoder.failures() == {"miss other_prompt": 1}


def test_media_that_the_front_end_did_not_mark_as_hashed_are_not_shared(engines, caplog):
    pair = engines(store=True)
    unmarked = media(RED) | {"trace_headers": None}
    assert hand_off(pair, unmarked) == 0
    assert reuse(pair, unmarked) == 0
    assert reuse(pair, media(RED)) == STORED
    assert "no uuid and no mm_hashes" in caplog.text


def test_start_up_says_that_the_rust_front_end_shares_no_media(engines, caplog, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    engines()
    assert "never shared: with VLLM_USE_RUST_FRONTEND" in caplog.text


@pytest.mark.parametrize("kind", [PLAIN, KINDS["window"]], ids=["plain", "window"])
def test_media_that_the_first_release_stored_are_loaded_and_extended(with_processor, kind):
    released, first, second, edited = (with_processor(each, kind) for each in (None, "a", "a", "b"))

    def loaded(engine, prompt):
        tokens = engine.run(engine.submit(prompt, inputs=media(RED))).loaded_tokens
        engine.clear_prefix_cache()
        return tokens

    longer = PROMPT + random_prompt(400, "more")
    assert loaded(released, PROMPT) == 0
    assert loaded(first, longer) == STORED
    assert loaded(second, longer) == 688
    assert loaded(edited, longer) == STORED


def test_an_edited_processor_loads_only_text_from_a_store(with_processor):
    writer, alike, edited = map(with_processor, "aab")
    assert reuse((writer, edited), media(RED)) == 0
    assert reuse((writer, alike), media(RED)) == STORED
    assert reuse((writer, edited)) == STORED


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"backend": "store"}, {"store": False}], ids=str)
@pytest.mark.parametrize(
    ("prefiller", "decoder", "loads"),
    [("a", "a", HANDED_OFF), (None, "a", HANDED_OFF), ("a", None, HANDED_OFF), ("a", "b", 0)],
)
def test_only_an_edited_processor_stops_a_hand_off_and_only_of_media(
    with_processor, options, prefiller, decoder, loads
):
    pair = [with_processor(config, **options) for config in (prefiller, decoder)]
    assert hand_off(pair, media(RED)) == loads
    assert pair[1].failures() == ({} if loads else {"miss other_model": 1})
    assert hand_off(pair) == HANDED_OFF


@pytest.mark.parametrize("modality", ["video", "image"])
def test_pruning_keeps_media_from_being_shared_under_mrope(engines, caplog, modality):
    pair = engines(store=True, mrope=True, **PRUNED)
    start_up = caplog.text
    assert hand_off(pair, media(RED, modality)) == 0
    assert reuse(pair, media(RED, modality)) == 0
    assert hand_off(pair) == HANDED_OFF
    assert "--video-pruning-rate" in start_up


@pytest.mark.parametrize("flags", [PRUNED, {"mrope": True}])
def test_pruning_alone_and_mrope_alone_do_no_harm(engines, flags):
    assert hand_off(engines(**flags), media(RED, "video")) == HANDED_OFF


def test_a_prompt_that_is_computed_at_shifted_positions_is_not_stored(engines):
    pair = engines(store=True, mrope=True)
    assert reuse(pair, mrope_position_delta=-16) == 0
    assert reuse(pair, {"cache_salt": "next"}, mrope_position_delta=0) == STORED


def test_an_unknown_extra_argument_counts_and_a_harmless_one_does_not(engines):
    def extra(**arguments):
        return {"extra_args": arguments}

    pair = engines()
    assert hand_off(pair, extra(steer=1), extra(steer=2)) == 0
    assert hand_off(pair, extra(steer=1), extra()) == 0
    assert hand_off(pair, extra(steer=object())) == 0
    assert hand_off(pair, extra(steer=1, a="\ud800"), extra(a="\ud800", steer=1)) == HANDED_OFF
    assert hand_off(pair, extra(session_id="a"), extra()) == HANDED_OFF


def test_an_adapter_that_changes_during_the_prefill_is_not_handed_off(rig, tmp_path):
    prefiller = rig(PLAIN)
    decoder = rig(PLAIN)
    ours = {"lora_request": LoRARequest("a", 1, write_adapter(tmp_path / "ours", 1))}
    theirs = {"lora_request": LoRARequest("a", 2, write_adapter(tmp_path / "theirs", 1))}
    assert hand_off((prefiller, decoder), ours, theirs) == HANDED_OFF

    request = prefiller.submit(PROMPT, 1, inputs=ours, do_remote_decode=True)
    write_adapter(tmp_path / "ours", 2)
    params = prefiller.run(request).params
    assert decoder.run(decoder.submit(PROMPT, inputs=theirs, **params)).loaded_tokens == 0


@pytest.mark.slow
def test_an_adapter_whose_files_hang_holds_up_the_scheduler_only_once(rig, tmp_path):
    engine = rig(PLAIN)
    inputs = {"lora_request": LoRARequest("a", 1, write_adapter(tmp_path / "a", 1))}
    pipe = tmp_path / "a" / "adapter_config.json"
    pipe.unlink()
    os.mkfifo(pipe)  # Reading it blocks until someone writes.
    rescue = threading.Timer(15, pipe.write_text, ["{}"])
    rescue.start()
    try:
        started = time.monotonic()
        requests = [engine.submit(PROMPT, 1, inputs=inputs) for _ in range(20)]
        assert time.monotonic() - started < 10
        engine.run(requests[-1])
    finally:
        rescue.cancel()
        os.close(os.open(pipe, os.O_RDWR))

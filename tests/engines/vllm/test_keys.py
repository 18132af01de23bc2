"""What vLLM's own config and requests put into a store's keys."""

import hashlib
import time

import pytest

pytest.importorskip("vllm")

import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.config import MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvconn.config.options import Options
from kvconn.engines.vllm import lora as lora_identity
from kvconn.engines.vllm.identity import engine_identity, store_identity
from kvconn.engines.vllm.prompt import store_inputs
from kvconn.store.keys import HashChain, root_hash
from tests.helpers.vllm.configs import engine_config, write_model


def identity(config, **options):
    parsed = Options.parse({"store": "file:///kv", **options})
    return store_identity(engine_identity(config), config, parsed)


def make_config(folder, weights=1.0, **arguments):
    return engine_config(write_model(folder, weights=weights), **arguments)


def chunk_hashes(image=None, adapters_load_late=True, **request_fields):
    """Return the hashes of a 600-token prompt's chunks, or None if it must not use a store."""
    if image:
        place = PlaceholderRange(offset=300, length=20)
        request_fields["mm_features"] = [MultiModalFeatureSpec(None, "image", image, place)]
    request = Request("r", list(range(600)), SamplingParams(), None, **request_fields)
    inputs = store_inputs(request, adapters_load_late)
    if inputs is None:
        return None
    root = root_hash(b"model", "", b"", inputs.context)
    return HashChain(root, inputs.tokens, inputs.extra_keys, 0).prefix(600).hashes


def write_adapter(folder, adapter_id):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    save_file({"a": torch.full([4], adapter_id)}, folder / "adapter_model.safetensors")
    return LoRARequest("a", adapter_id, str(folder))


def test_the_identity_is_the_content_and_not_the_path(tmp_path):
    ours = identity(make_config(tmp_path / "a"))
    assert ours == identity(make_config(tmp_path / "b"))
    assert ours != identity(make_config(tmp_path / "a", weights=2.0))
    assert ours != identity(make_config(tmp_path / "b", kv_cache_dtype="fp8"))


def test_the_identity_follows_the_users_flags_and_not_what_a_model_edits_as_it_loads(tmp_path):
    def override(hf_config):
        hf_config.update({"rms_norm_eps": 0.1})
        return hf_config

    config = make_config(tmp_path)
    ours = identity(config)
    config.model_config.hf_config.rope_parameters["partial_rotary_factor"] = 1.0
    assert identity(config) == ours
    for flags in (
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}},
        {"hf_overrides": override},
        {"disable_sliding_window": True},
    ):
        assert identity(make_config(tmp_path, **flags)) != ours


def test_stored_keys_stay_as_they_were_released(tmp_path):
    fields = identity(make_config(tmp_path))
    assert {key: value for key, value in fields.items() if not key.startswith("config.")} == {
        "weights": '"86155795e9882c789b9120baf2f59d98"',
        "dtype": '"bfloat16"',
        "cache_dtype": '"bfloat16"',
        "vllm": "0.35",
    }
    assert fields["config.num_hidden_layers"] == "2"
    last_hash = chunk_hashes("image", cache_salt="salt")[-1]
    assert hashlib.sha256(last_hash).hexdigest()[:16] == "c3303911826b136d"


def test_an_image_counts_from_its_place_and_a_salt_from_the_start():
    plain = chunk_hashes()
    first = chunk_hashes("1111abcd")
    second = chunk_hashes("2222abcd")
    assert first == chunk_hashes("1111abcd")
    assert first[0] == second[0] == plain[0]
    assert set(first[1:]).isdisjoint(second + plain)
    assert set(chunk_hashes(cache_salt="a")).isdisjoint(chunk_hashes(cache_salt="b") + plain)


def test_an_adapter_that_was_swapped_does_not_use_the_store(tmp_path, monkeypatch):
    kept = write_adapter(tmp_path / "a", 11)
    swapped = write_adapter(tmp_path / "b", 12)
    write_adapter(tmp_path / "c", 13)
    time.sleep(0.02)
    monkeypatch.setattr(lora_identity, "_STARTED_NS", time.time_ns())
    time.sleep(0.02)
    (tmp_path / "b").rename(tmp_path / "old")
    (tmp_path / "c").rename(tmp_path / "b")
    (tmp_path / "link").symlink_to("a")
    behind_a_new_link = LoRARequest("a", 14, str(tmp_path / "link"))
    with_a_used_id = LoRARequest("its id again", 11, str(tmp_path / "old"))
    assert chunk_hashes(lora_request=kept, adapters_load_late=False)
    assert not chunk_hashes(lora_request=swapped, adapters_load_late=False)
    assert not chunk_hashes(lora_request=behind_a_new_link, adapters_load_late=False)
    assert not chunk_hashes(lora_request=with_a_used_id)


def test_an_adapter_in_doubt_does_not_use_the_store(tmp_path):
    adapter = write_adapter(tmp_path, 21)
    assert chunk_hashes(lora_request=adapter) not in (None, chunk_hashes())
    # The adapter is newer than what the workers would have loaded at start-up.
    assert chunk_hashes(lora_request=adapter, adapters_load_late=False) is None
    assert chunk_hashes(lora_request=LoRARequest("b", 22, "someone/on-a-hub")) is None


def test_images_that_are_not_named_by_content_are_refused(tmp_path):
    config = make_config(tmp_path, enable_prefix_caching=False)
    config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)
    with pytest.raises(ValueError, match="--mm-processor-cache-gb above 0"):
        identity(config)


def test_weights_without_a_fingerprint_need_a_namespace(tmp_path):
    unreadable = make_config(tmp_path / "a", weights=None)
    sent_later = make_config(tmp_path / "b")
    sent_later.load_config.load_format = "dummy"
    sent_later.weight_transfer_config = object()
    for config in unreadable, sent_later:
        with pytest.raises(ValueError, match="Set the option store_namespace"):
            identity(config)
        assert identity(config, store_namespace="run 7, step 100")

"""What vLLM's own config and requests put into a store's keys."""

import hashlib
import json
import time

import pytest
import torch
import vllm
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.config import CacheConfig, LoadConfig, ModelConfig, MultiModalConfig, ParallelConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvconn.config.options import Options
from kvconn.engines.vllm import adapters
from kvconn.engines.vllm.identity import engine_identity, store_identity, stored_inputs
from kvconn.store.keys import HashChain, root_hash

pytestmark = pytest.mark.engine

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2}


class Config:
    def __init__(self, folder, weights=1.0, model=None, **cache):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(LLAMA))
        if weights:
            save_file({"w": torch.full([9000], weights)}, folder / "model.safetensors")
        self.model_config = ModelConfig(
            str(folder), dtype="bfloat16", skip_tokenizer_init=True, **(model or {})
        )
        self.cache_config, self.load_config = CacheConfig(**cache), LoadConfig()
        self.parallel_config = ParallelConfig()
        self.lora_config = self.weight_transfer_config = self.speculative_config = None

    def identity(self, **options):
        settings = Options.parse({"store": "file:///kv", **options})
        return store_identity(engine_identity(self), self, settings, vllm.__version__)


def links(image=None, late=True, **inputs):
    place = PlaceholderRange(offset=300, length=20)
    images = image and [MultiModalFeatureSpec(None, "image", image, place)]
    request = Request("r", list(range(600)), SamplingParams(), None, mm_features=images, **inputs)
    if found := stored_inputs(request, late):
        root = root_hash(b"model", "", b"", found["context"])
        return HashChain(root, found["tokens"], found["marks"], 0).prefix(600).links


def test_the_identity_is_the_content_and_not_the_path(tmp_path):
    ours = Config(tmp_path / "a").identity()
    assert ours == Config(tmp_path / "b").identity()
    assert ours != Config(tmp_path / "a", weights=2.0).identity()
    assert ours != Config(tmp_path / "b", cache_dtype="fp8").identity()


def test_the_identity_follows_the_users_flags_and_not_what_a_model_edits_as_it_loads(tmp_path):
    config = Config(tmp_path)
    ours = config.identity()
    config.model_config.hf_config.rope_parameters["partial_rotary_factor"] = 1.0
    assert config.identity() == ours
    for flags in (
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}},
        {"hf_overrides": lambda given: given.update({"rms_norm_eps": 0.1}) or given},
        {"disable_sliding_window": True},
    ):
        assert Config(tmp_path, model=flags).identity() != ours


def test_stored_keys_stay_as_they_were_released(tmp_path):
    identity = Config(tmp_path).identity()
    assert {key: value for key, value in identity.items() if not key.startswith("config.")} == {
        "weights": '"86155795e9882c789b9120baf2f59d98"',
        "dtype": '"bfloat16"',
        "cache_dtype": '"bfloat16"',
        "vllm": "0.35",
    }
    assert identity["config.num_hidden_layers"] == "2"
    assert (
        hashlib.sha256(links("image", cache_salt="salt")[-1]).hexdigest()[:16] == "c3303911826b136d"
    )


def test_an_image_counts_from_its_place_and_a_salt_from_the_start():
    first, second = links("1111abcd"), links("2222abcd")
    assert first == links("1111abcd") and first[0] == second[0] == links()[0]
    assert not {*first[1:]} & {*second, *links()}
    assert not {*links(cache_salt="a")} & {*links(cache_salt="b"), *links()}


def adapter_in(folder, number):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    save_file({"a": torch.full([4], number)}, folder / "adapter_model.safetensors")
    return LoRARequest("a", number, str(folder))


def test_an_adapter_that_was_swapped_does_not_use_the_store(tmp_path, monkeypatch):
    kept, moved, _ = (adapter_in(tmp_path / name, i) for i, name in enumerate("abc", 11))
    time.sleep(0.02)
    monkeypatch.setattr(adapters, "_STARTED_NS", time.time_ns())
    time.sleep(0.02)
    (tmp_path / "b").rename(tmp_path / "old")
    (tmp_path / "c").rename(tmp_path / "b")
    (tmp_path / "link").symlink_to("a")
    assert links(lora_request=kept, late=False)
    assert not links(lora_request=moved, late=False)
    assert not links(lora_request=LoRARequest("a", 14, str(tmp_path / "link")), late=False)
    assert not links(lora_request=LoRARequest("its id again", 11, str(tmp_path / "old")))


def test_an_adapter_in_doubt_does_not_use_the_store(tmp_path):
    adapter = adapter_in(tmp_path, 21)
    assert links(lora_request=adapter) not in (None, links())
    assert links(lora_request=adapter, late=False) is None  # newer than what the workers loaded
    assert links(lora_request=LoRARequest("b", 22, "someone/on-a-hub")) is None


def test_settings_that_would_spoil_the_keys_are_refused(tmp_path):
    config = Config(tmp_path / "a", enable_prefix_caching=False)
    config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)
    with pytest.raises(ValueError, match="--mm-processor-cache-gb above 0"):
        config.identity()

    unknown, sent_later = Config(tmp_path / "b", weights=None), Config(tmp_path / "c")
    sent_later.load_config.load_format, sent_later.weight_transfer_config = "dummy", object()
    for config in unknown, sent_later:
        with pytest.raises(ValueError, match="Set the option store_namespace"):
            config.identity()
        assert config.identity(store_namespace="run 7, step 100")

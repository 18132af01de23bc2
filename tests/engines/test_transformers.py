"""The adapter for transformers, with small random models."""

import pytest
import torch
import transformers

from kvconn.engines import transformers as adapter
from tests.helpers.models import make_model, random_prompt, shortfall


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "olmo2"])
def test_a_cache_round_trips_and_decoding_goes_on(tmp_path, device, kind):
    model = make_model(kind, tmp_path).to(device)
    prompt = random_prompt(37, 0)
    past = transformers.DynamicCache()
    output = [adapter.forward(model, prompt, past)]

    cache = adapter.allocate_cache(model, 8)
    blocks = [6, 0, 3]
    adapter.put_past(cache, blocks, past)
    restored = adapter.get_past(cache, blocks, len(prompt))
    for restored_layer, original_layer in zip(restored.layers, past.layers, strict=True):
        assert torch.equal(restored_layer.keys, original_layer.keys)
        assert torch.equal(restored_layer.values, original_layer.values)

    for _ in range(8):
        output.append(adapter.forward(model, output[-1:], restored))
    assert shortfall(model.cpu(), prompt, output) == 0


def test_a_sliding_window_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="SlidingWindow"):
        adapter.allocate_cache(make_model("gemma3_text", tmp_path), 8)


def test_identity_depends_on_the_weights_and_not_on_their_folder(tmp_path):
    def save_and_load(name, seed):
        make_model("llama", tmp_path / name, seed=seed)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)

    original = adapter.identity(save_and_load("original", seed=0))
    assert adapter.identity(save_and_load("copy", seed=0)) == original

    other_model = save_and_load("other", seed=1)
    before_the_update = adapter.identity(other_model)
    assert before_the_update != original
    other_model.model.layers[0].self_attn.k_proj.weight.data += 0.01
    assert adapter.identity(other_model) != before_the_update


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, False),
        ({"is_causal": False}, True),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, True),
    ],
    ids=str,
)
def test_a_model_whose_kv_depends_on_later_tokens_gets_a_warning(tmp_path, caplog, changes, warns):
    model = make_model("llama", tmp_path)
    model.config.update(changes)
    adapter.identity(model)
    assert ("must not share a prefix" in caplog.text) == warns

import pytest
import torch
import transformers

from kvconn.engines import transformers as adapter
from tests.helpers.models import make_model, random_prompt, shortfall


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "olmo2"])
def test_a_cache_round_trips_and_decoding_goes_on(tmp_path, device, kind):
    model, prompt = make_model(kind, tmp_path).to(device), random_prompt(37, 0)
    past = transformers.DynamicCache()
    output = [adapter.forward(model, prompt, past)]
    cache = adapter.allocate_cache(model, 8)
    adapter.put_past(cache, [6, 0, 3], past)
    restored = adapter.get_past(cache, [6, 0, 3], 37)
    for ours, theirs in zip(restored.layers, past.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)
    for _ in range(8):
        output.append(adapter.forward(model, output[-1:], restored))
    assert shortfall(model.cpu(), prompt, output) == 0


def test_a_sliding_window_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="SlidingWindow"):
        adapter.allocate_cache(make_model("gemma3_text", tmp_path), 8)


def test_identity_is_content(tmp_path):
    identities = []
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        make_model("llama", tmp_path / name, seed=seed)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        identities.append(adapter.identity(model))
    assert identities[0] == identities[1] != identities[2]
    model.model.layers[0].self_attn.k_proj.weight.data += 0.01
    assert adapter.identity(model) != identities[2]

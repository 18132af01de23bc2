from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import kvconn
from kvconn.cache.identity import difference
from kvconn.engines.vllm.adapters import adapter_identity


def save(folder, *shards):
    folder.mkdir()
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"{folder.name}-{number}.safetensors")
    return kvconn.fingerprint(folder)


def test_a_fingerprint_follows_the_weights_and_not_their_files(tmp_path):
    q, k, scale = torch.randn(256, 256), torch.randn(256, 256), torch.ones(1)
    whole = save(tmp_path / "whole", {"q": q, "k": k, "scale": scale})
    assert save(tmp_path / "in two", {"k": k}, {"scale": scale, "q": q}) == whole
    assert save(tmp_path / "tuned", {"q": q, "k": k + 1e-3, "scale": scale}) != whole
    assert save(tmp_path / "swapped", {"q": k, "k": q, "scale": scale}) != whole
    assert save(tmp_path / "rescaled", {"q": q, "k": k, "scale": scale * 2}) != whole


def test_other_weight_files(tmp_path):
    with pytest.raises(ValueError, match="holds no weights"):
        kvconn.fingerprint(tmp_path)
    prints = set()
    for _ in range(2):
        torch.save({"q": torch.randn(64)}, tmp_path / "pytorch_model.bin")
        prints.add(kvconn.fingerprint(tmp_path))
    assert len(prints) == 2


def test_an_adapter_is_its_content_and_matches_none_once_its_files_change(tmp_path):
    def write(name, value):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "adapter_config.json").write_text("{}")
        save_file({"a": torch.ones(value)}, tmp_path / name / "adapter_model.safetensors")

    def identity(name, load_id):
        return adapter_identity(
            SimpleNamespace(lora_path=tmp_path / name, lora_int_id=load_id, load_inplace=True)
        )

    for name, value in ("here", 1), ("there", 1), ("other", 2):
        write(name, value)
    assert identity("here", 1) == identity("there", 2) != identity("other", 3)
    write("here", 2)
    assert identity("here", 1) not in (identity("there", 2), identity("other", 3))
    assert identity("here", 4) == identity("other", 3)


def test_a_difference_names_its_field():
    ours = kvconn.model_identity({"_name_or_path": "/a", "rope": {"theta": 1e4}}, "w")
    assert ours == kvconn.model_identity({"_name_or_path": "/b", "rope": {"theta": 1e4}}, "w")
    theirs = kvconn.model_identity({"rope": {"theta": 5e5}}, "w")
    assert difference(theirs, ours) == "config.rope.theta is 500000.0 there and 10000.0 here"

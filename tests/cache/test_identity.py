from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import kvconn
from kvconn.cache.identity import difference
from kvconn.engines.vllm.lora import adapter_identity


def fingerprint_of(folder, *shards):
    folder.mkdir()
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"{folder.name}-{number}.safetensors")
    return kvconn.fingerprint(folder)


def test_a_fingerprint_follows_the_weights_and_not_their_files(tmp_path):
    q = torch.randn(256, 256)
    k = torch.randn(256, 256)
    scale = torch.ones(1)
    whole = fingerprint_of(tmp_path / "whole", {"q": q, "k": k, "scale": scale})
    assert fingerprint_of(tmp_path / "in two", {"k": k}, {"scale": scale, "q": q}) == whole
    assert fingerprint_of(tmp_path / "tuned", {"q": q, "k": k + 1e-3, "scale": scale}) != whole
    assert fingerprint_of(tmp_path / "swapped", {"q": k, "k": q, "scale": scale}) != whole
    assert fingerprint_of(tmp_path / "rescaled", {"q": q, "k": k, "scale": scale * 2}) != whole


def test_a_fingerprint_needs_weights_but_not_safetensors(tmp_path):
    with pytest.raises(ValueError, match="holds no weights"):
        kvconn.fingerprint(tmp_path)
    fingerprints = set()
    for _ in range(2):
        torch.save({"q": torch.randn(64)}, tmp_path / "pytorch_model.bin")
        fingerprints.add(kvconn.fingerprint(tmp_path))
    assert len(fingerprints) == 2


def test_a_lora_is_known_by_its_content_and_matches_no_other_once_its_files_change(tmp_path):
    def write(name, size):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text("{}")
        save_file({"a": torch.ones(size)}, folder / "adapter_model.safetensors")

    def identity(name, load_id):
        return adapter_identity(
            SimpleNamespace(lora_path=tmp_path / name, lora_int_id=load_id, load_inplace=True)
        )

    write("here", size=1)
    write("there", size=1)
    write("other", size=2)
    assert identity("here", 1) == identity("there", 2)
    assert identity("there", 2) != identity("other", 3)

    write("here", size=2)
    assert identity("here", 1) not in (identity("there", 2), identity("other", 3))
    assert identity("here", 4) == identity("other", 3)


def test_a_difference_names_its_field():
    ours = kvconn.model_identity({"_name_or_path": "/a", "rope": {"theta": 1e4}}, "w")
    assert ours == kvconn.model_identity({"_name_or_path": "/b", "rope": {"theta": 1e4}}, "w")
    theirs = kvconn.model_identity({"rope": {"theta": 5e5}}, "w")
    assert difference(theirs, ours) == "config.rope.theta is 500000.0 there and 10000.0 here"

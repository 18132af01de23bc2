import pytest
import torch
from safetensors.torch import save_file

import kvconn
from kvconn.cache.identity import difference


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


def test_a_difference_names_its_field():
    ours = kvconn.model_identity({"_name_or_path": "/a", "rope": {"theta": 1e4}}, "w")
    assert ours == kvconn.model_identity({"_name_or_path": "/b", "rope": {"theta": 1e4}}, "w")
    theirs = kvconn.model_identity({"rope": {"theta": 5e5}}, "w")
    assert difference(theirs, ours) == "config.rope.theta is 500000.0 there and 10000.0 here"

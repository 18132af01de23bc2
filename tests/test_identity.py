import pytest
import torch
from safetensors.torch import save_file

import kvconn
from kvconn.cache.identity import difference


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


def test_a_difference_names_its_field():
    ours = kvconn.model_identity({"_name_or_path": "/a", "rope": {"theta": 1e4}}, "w")
    assert ours == kvconn.model_identity({"_name_or_path": "/b", "rope": {"theta": 1e4}}, "w")
    theirs = kvconn.model_identity({"rope": {"theta": 5e5}}, "w")
    assert difference(theirs, ours) == "config.rope.theta is 500000.0 there and 10000.0 here"

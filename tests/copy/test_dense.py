"""`put_kv` and `get_kv`, for every kind of layer and for bad arguments."""

from dataclasses import replace

import pytest
import torch

import kvconn
from tests.helpers.caches import Geometry, cells

FORMS = {
    "mha": Geometry(heads=8),
    "gqa-separate": Geometry(form="separate", layout="LBHNC"),
    "narrow-v": Geometry(widths=(48, 32)),
    "narrow-v-separate": Geometry(form="separate", widths=(48, 32)),
    "mla": Geometry(form="mla", heads=1, widths=(512, 64), blocks=8),
}


def as_bytes(layer_kv):
    tensors = layer_kv if isinstance(layer_kv, tuple) else [layer_kv]
    return [tensor.view(torch.uint8).cpu() for tensor in tensors]


def naive_put(cache, blocks, kv, start):
    for name, layer_kv in kv.items():
        fields = as_bytes(layer_kv)
        for token in range(len(fields[0])):
            for cell, field in zip(cells(cache, name, blocks, start + token), fields, strict=True):
                cell[:] = field[token]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_put_then_get(device, form, dtype):
    geometry = replace(FORMS[form], dtype=getattr(torch, dtype))
    other_cache, _ = geometry.build(1)
    kv = kvconn.get_kv(other_cache, [0, 1, 2], 35)
    cache, raw = geometry.build(2, device)
    blocks = [5, 2, 7]
    expected = raw.cpu().clone()
    naive_put(geometry.over(expected), blocks, kv, start=9)

    kvconn.put_kv(cache, blocks, kv, start=9)
    assert torch.equal(raw.cpu(), expected)

    for name, layer_kv in kvconn.get_kv(cache, torch.tensor(blocks), 35, start=9).items():
        assert isinstance(layer_kv, torch.Tensor) == (form == "mla")
        for read, written in zip(as_bytes(layer_kv), as_bytes(kv[name]), strict=True):
            assert torch.equal(read, written)


def test_one_cache_may_mix_kinds(device):
    latent_pages = torch.zeros(4, 8, 24, device=device)
    kv_pages = torch.zeros(4, 2, 8, 16, device=device)
    layers = {"mla": kvconn.Layer.mla(latent_pages), "gqa": kvconn.Layer.packed_kv(kv_pages)}
    latent = torch.randn(8, 24)
    k = torch.randn(8, 2, 8)
    v = torch.randn(8, 2, 8)

    kvconn.put_kv(kvconn.KVCache(layers), [3], {"mla": latent, "gqa": (k, v)})

    assert torch.equal(latent_pages[3].cpu(), latent)
    assert torch.equal(kv_pages[3].cpu(), torch.cat([k, v], 2).transpose(0, 1))


def k_and_v(tokens=20, heads=2, width=32, dtype=torch.bfloat16):
    ones = torch.ones(tokens, heads, width, dtype=dtype)
    return ones, ones


@pytest.mark.parametrize(
    ("last_layer", "blocks", "message"),
    [
        (k_and_v(dtype=torch.float16), [0, 1], "holds torch.bfloat16, not torch.float16"),
        (k_and_v(heads=3), [0, 1], "has shape"),
        (k_and_v(width=31), [0, 1], "has shape"),
        (k_and_v(tokens=19), [0, 1], "same number of tokens"),
        (torch.ones(20, 64), [0, 1], "holds K/V"),
        (None, [0, 1], r"check \['c'\]"),
        (k_and_v(), [0], "need 2 blocks"),
        (k_and_v(), [0, 64], "64 is outside"),
        (k_and_v(), [0, -1], "-1 is outside"),
        (k_and_v(), [3, 3], "written twice"),
        (k_and_v(), [0, 1.5], "integers"),
        (k_and_v(), [0, 1 << 70], "outside"),
    ],
)
def test_bad_input_moves_no_byte(device, last_layer, blocks, message):
    cache, raw = Geometry().build(0, device)
    before = raw.clone()
    kv = {"a": k_and_v(), "b": k_and_v()}
    if last_layer is not None:
        kv["c"] = last_layer
    with pytest.raises(ValueError, match=message):
        kvconn.put_kv(cache, blocks, kv)
    assert torch.equal(raw, before)


@pytest.mark.parametrize(
    ("tokens", "start", "message"), [(10**12, 0, "blocks"), (-1, 0, "cannot"), (1, -1, "cannot")]
)
def test_get_refuses_a_bad_range(tokens, start, message):
    cache, _ = Geometry().build(0)
    with pytest.raises(ValueError, match=message):
        kvconn.get_kv(cache, [0], tokens, start=start)


def test_no_tokens_can_be_read_and_written():
    cache, _ = Geometry().build(0)
    kv = kvconn.get_kv(cache, [], 0)
    kvconn.put_kv(cache, [], kv)
    k, _ = kv["a"]
    assert k.shape == (0, 2, 32)

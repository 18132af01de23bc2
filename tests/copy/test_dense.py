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
BLOCKS = [5, 2, 7]


def as_bytes(value):
    return [t.view(torch.uint8).cpu() for t in (value if isinstance(value, tuple) else [value])]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_put_then_get(device, form, dtype):
    geometry = Geometry(**{**vars(FORMS[form]), "dtype": getattr(torch, dtype)})
    kv = kvconn.get_kv(geometry.build(1)[0], [0, 1, 2], 35)
    cache, raw = geometry.build(2, device)
    expected = raw.cpu().clone()
    reference = geometry.over(expected)
    for name, value in kv.items():
        for i in range(35):
            for cell, data in zip(
                cells(reference, name, BLOCKS, 9 + i), as_bytes(value), strict=True
            ):
                cell[:] = data[i]

    kvconn.put_kv(cache, BLOCKS, kv, start=9)

    assert torch.equal(raw.cpu(), expected)
    for name, value in kvconn.get_kv(cache, torch.tensor(BLOCKS), 35, start=9).items():
        assert isinstance(value, torch.Tensor) == (form == "mla")
        assert all(map(torch.equal, as_bytes(value), as_bytes(kv[name])))


def test_one_cache_may_mix_kinds(device):
    latent, packed = (torch.zeros(s, device=device) for s in [(4, 8, 24), (4, 2, 8, 16)])
    cache = kvconn.KVCache({"m": kvconn.Layer.mla(latent), "d": kvconn.Layer.packed_kv(packed)})
    m, k, v = torch.randn(8, 24), torch.randn(8, 2, 8), torch.randn(8, 2, 8)
    kvconn.put_kv(cache, [3], {"m": m, "d": (k, v)})
    assert torch.equal(latent[3].cpu(), m)
    assert torch.equal(packed[3].cpu(), torch.cat([k, v], 2).transpose(0, 1))


def pair(tokens=20, heads=2, width=32, dtype=torch.bfloat16):
    return (torch.ones(tokens, heads, width, dtype=dtype),) * 2


@pytest.mark.parametrize(
    ("last_layer", "blocks", "cause"),
    [
        (pair(dtype=torch.float16), [0, 1], "holds torch.bfloat16, not torch.float16"),
        (pair(heads=3), [0, 1], "has shape"),
        (pair(width=31), [0, 1], "has shape"),
        (pair(tokens=19), [0, 1], "same number of tokens"),
        (torch.ones(20, 64), [0, 1], "holds K/V"),
        (None, [0, 1], r"check \['c'\]"),
        (pair(), [0], "need 2 blocks"),
        (pair(), [0, 64], "64 is outside"),
        (pair(), [0, -1], "-1 is outside"),
        (pair(), [3, 3], "written twice"),
        (pair(), [0, 1.5], "integers"),
        (pair(), [0, 1 << 70], "outside"),
    ],
)
def test_bad_input_moves_no_byte(device, last_layer, blocks, cause):
    cache, raw = Geometry().build(0, device)
    before = raw.clone()
    kv = {"a": pair(), "b": pair()} | ({} if last_layer is None else {"c": last_layer})
    with pytest.raises(ValueError, match=cause):
        kvconn.put_kv(cache, blocks, kv)
    assert torch.equal(raw, before)


@pytest.mark.parametrize(
    ("tokens", "start", "cause"), [(10**12, 0, "blocks"), (-1, 0, "cannot"), (1, -1, "cannot")]
)
def test_get_refuses_a_bad_range(tokens, start, cause):
    with pytest.raises(ValueError, match=cause):
        kvconn.get_kv(Geometry().build(0)[0], [0], tokens, start=start)


def test_no_tokens():
    cache, _ = Geometry().build(0)
    kv = kvconn.get_kv(cache, [], 0)
    kvconn.put_kv(cache, [], kv)
    assert kv["a"][0].shape == (0, 2, 32)


PAGES = torch.zeros(4, 2, 8, 16)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (kvconn.Layer.mla(PAGES), "one head"),
        (kvconn.Layer.kv(PAGES, PAGES.half()), "only their widths"),
        (kvconn.Layer.kv(PAGES, PAGES, first_head=1), "exceed total_heads"),
        (kvconn.Layer.packed_kv(PAGES[0]), "expected"),
        (kvconn.Layer.packed_kv(PAGES[..., ::2]), "dense"),
        (kvconn.Layer.packed_kv(PAGES[:1].expand(4, -1, -1, -1)), "overlap"),
        (kvconn.Layer.packed_kv(PAGES[:3]), "do not make 4 blocks"),
        (kvconn.Layer.packed_kv(PAGES.to("meta")), "is not on cpu"),
        (PAGES, "Layer.kv"),
    ],
)
def test_a_bad_layer_is_named(layer, cause):
    with pytest.raises(ValueError, match=f"layer 'bad'.*{cause}"):
        kvconn.KVCache({"good": kvconn.Layer.packed_kv(PAGES), "bad": layer})

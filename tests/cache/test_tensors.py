import pytest
import torch

import kvconn

PAGES = torch.zeros(4, 2, 8, 16)


@pytest.mark.parametrize(
    ("layer", "message"),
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
def test_a_bad_layer_is_named(layer, message):
    with pytest.raises(ValueError, match=f"layer 'bad'.*{message}"):
        kvconn.KVCache({"good": kvconn.Layer.packed_kv(PAGES), "bad": layer})

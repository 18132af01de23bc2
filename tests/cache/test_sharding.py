from dataclasses import replace

import pytest
import torch

from kvconn.cache.sharding import HeadSlice, assign
from tests.helpers.caches import Geometry, tp_ranks


def spec_of(geometry):
    cache, _ = geometry.build(0)
    return cache.spec


def sharded_specs(model, tp):
    return [spec_of(rank) for rank in tp_ranks(model, tp)]


def test_replicated_heads_are_read_once():
    model = Geometry(layers=("a",), heads=2)
    (whole,) = sharded_specs(model, tp=1)
    shards = sharded_specs(model, tp=4)
    for shard, head in zip(shards, [0, 0, 1, 1], strict=True):
        assert assign([whole], shard) == {0: [HeadSlice("a", head, 1)]}
    assert assign(shards, whole) == {0: [HeadSlice("a", 0, 1)], 2: [HeadSlice("a", 1, 1)]}


def test_readers_of_a_latent_spread_over_its_copies():
    replicas = sharded_specs(Geometry(form="mla", heads=1), tp=4)
    sources_by_rank = [list(assign(replicas, replicas[0], rank)) for rank in range(4)]
    assert sources_by_rank == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": torch.float16}, "dtype"),
        ({"widths": (16, 48)}, "bytes per head"),
        ({"form": "mla"}, "kind"),
        ({"total_heads": 4}, "KV heads"),
        ({"layers": ("a", "b")}, "lacks head 0 of layer 'c'"),
    ],
)
def test_what_cannot_be_converted_is_named(change, message):
    model = Geometry(heads=1)
    source = spec_of(replace(model, **change))
    dest = spec_of(model)
    with pytest.raises(ValueError, match=message):
        assign([source], dest)

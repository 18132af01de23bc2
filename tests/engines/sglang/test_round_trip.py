"""Real host pools, from one process to another, through back ends that SGLang's factory made."""

import itertools
import json
import os

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from torch.utils._python_dispatch import TorchDispatchMode

from kvconn import cli
from kvconn.cli.bench import sglang as bench
from kvconn.cli.child import Child
from tests.helpers.sglang.pools import Engine, digests, make, names, slots, transfer
from tests.helpers.store.places import place

MLA_LAYOUTS = "layer_first", "page_first", "page_first_direct"
MHA_LAYOUTS = *MLA_LAYOUTS, "page_head"
SOURCE, DEST = [5, 0, 7], [2, 7, 1]


@pytest.fixture(scope="module")
def writer():
    with Child(Engine) as child:
        yield child


@pytest.fixture(scope="module", params=["file", "tmpfs", "redis"])
def options(request, tmp_path_factory, tmpfs):
    usual = request.param, tmp_path_factory.mktemp("store")
    with place(*(("file", tmpfs) if request.param == "tmpfs" else usual)) as (options, _):
        yield options


def round_trip(writer, shapes, options, *ways):
    theirs, reader = writer.call("start", shapes, options), Engine()
    expected = reader.start(shapes, options)
    try:
        for shift, (saving, loading) in enumerate(ways):
            keys, source = names(3, os.urandom(8)), [(page + shift) % 8 for page in SOURCE]
            assert writer.call("save", saving, keys, source)
            assert reader.load(loading, keys, DEST)
            for name, (there, here) in itertools.product(shapes, zip(source, DEST, strict=True)):
                assert expected[name][here] != theirs[name][there]
                expected[name][here] = theirs[name][there]
            assert reader.digests() == expected
        assert reader.backend.clear()
    finally:
        writer.call("stop")
        reader.stop()


@pytest.mark.parametrize(
    "shape",
    [("olmo-2-7b", layout) for layout in MHA_LAYOUTS]
    + [("deepseek-v3", layout) for layout in MLA_LAYOUTS],
    ids="-".join,
)
def test_each_layout_arrives_exactly_whichever_calls_either_side_makes(writer, options, shape):
    round_trip(writer, {"kv": shape}, options, ("v1", "v1"), ("plain", "v1"), ("v1", "plain"))


@pytest.mark.parametrize("layout", MLA_LAYOUTS)
def test_window_mamba_and_indexer_pools_arrive_exactly(writer, options, layout):
    shapes = {"kv": ("mla", layout), "swa": ("mha", layout), "indexer": ("indexer", layout)}
    if layout != "layer_first":
        shapes |= {"mamba": ("mamba", layout), "draft": ("narrow-v", layout)}
        shapes["state"] = "mamba with a side state", layout
    round_trip(writer, shapes, options, ("v2", "v2"))


def test_mooncake_serves_too(writer, tmp_path):
    with place("mooncake", tmp_path) as (options, _):
        round_trip(writer, {"kv": ("deepseek-v3",)}, options, ("v1", "v1"))


def test_many_small_pages_and_a_gap(attach):
    source, dest = (make("mha", pages=700, page_size=1) for _ in range(2))
    keys, before, backend = names(700), digests(dest), attach(dest)
    stored = [page for page in range(700) if page != 600]
    assert all(attach(source).batch_set_v1([keys[page] for page in stored], slots(source, stored)))
    assert backend.batch_exists(keys) == 600
    assert backend.batch_get_v1(keys, slots(dest, range(700))) == [p != 600 for p in range(700)]
    assert digests(dest) == [*digests(source)[:600], before[600], *digests(source)[601:]]
    stats = backend.get_stats()
    assert stats.prefetch_pgs == [699] and stats.prefetch_bandwidth[0] > 0
    assert not backend.get_stats().prefetch_pgs


def test_single_calls_and_wrong_arguments(attach):
    pool = make("mha")
    backend, page = attach(pool), pool.get_data_page(4)
    assert backend.get("../a b") is None and not backend.exists("../a b")
    assert backend.set("../a b", page) and backend.exists("../a b")
    found = backend.get("../a b")
    assert found.dtype == page.dtype and torch.equal(*(t.view(torch.uint8) for t in (found, page)))
    assert backend.batch_get_v1([], torch.empty(0)) == [] and backend.batch_exists([]) == 0
    assert backend.batch_get_v1(["../a b"], torch.arange(3)) == [False]
    with pytest.raises(ValueError, match="2,304 bytes"):
        backend.get("../a b", page[1:].clone())
    assert backend.exists("../a b")


def test_an_anchor_without_bytes_still_marks_its_pages(attach):
    backend, keys = attach(LogicalHostPool(16, 4)), names(3)
    assert backend.batch_set_v1(keys[:2], torch.arange(8)) == [True, True]
    assert backend.batch_exists(keys) == 2
    assert backend.batch_get_v1(keys, torch.arange(12)) == [True, True, False]


@pytest.mark.parametrize("seed", range(12))
def test_hit_policies_agree_with_sglangs_file_back_end(attach, tmp_path, seed):
    pools = {"kv": make("mla"), "swa": make("mha"), "mamba": make("mha")}
    pools["indexer"] = make("indexer")
    peer = bench.standalone.create_backend("file", pools["kv"], {"file_storage_path": tmp_path})
    ours, keys, dice = attach(pools), names(8), torch.Generator().manual_seed(seed)
    for name, share in {"kv": 0.97, "indexer": 0.95, "swa": 0.8, "mamba": 0.6}.items():
        peer.register_mem_host_pool_v2(pools[name], name)
        pages = [page for page in range(8) if torch.rand(1, generator=dice) < share]
        for backend in ours, peer:
            backend.batch_set_v2([transfer(name, pools[name], [keys[p] for p in pages], pages)])
    wanted = [
        PoolTransfer("indexer"),
        PoolTransfer("swa", keys=keys[-3:], hit_policy=PoolHitPolicy.TRAILING_PAGES),
        PoolTransfer("mamba", keys=keys[-1:], hit_policy=PoolHitPolicy.TRAILING_PAGES),
    ]
    for some in [], *([one] for one in wanted), wanted:
        found, expected = (backend.batch_exists_v2(keys, some) for backend in (ours, peer))
        assert found.kv_hit_pages == expected.kv_hit_pages
        assert found.restorable_prefix_pages == expected.restorable_prefix_pages
        assert found.extra_pool_hit_pages.items() >= expected.extra_pool_hit_pages.items()


class OnlyPlainMemory(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not kwargs.get("pin_memory") and "pin" not in str(operation)
        assert str(kwargs.get("device") or "cpu") == "cpu"
        return operation(*args, **kwargs)


def test_nothing_is_pinned_and_cuda_is_never_started(attach):
    pools = {"kv": make("mla"), "indexer": make("indexer", "layer_first")}
    for pool in pools.values():
        pool.pin_memory = True  # as in a server, where a dummy page then comes from CUDA
    moves = [transfer(name, pool, names(2), [0, 1]) for name, pool in pools.items()]
    with OnlyPlainMemory():
        backend = attach(pools)
        done = {name: [True, True] for name in pools}
        assert backend.batch_set_v2(moves) == backend.batch_get_v2(moves) == done
        assert backend.get(names(1)[0]) is not None
    assert not torch.cuda.is_initialized()


def test_the_benchmark_moves_every_byte_with_every_back_end(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(bench, "PROMPT_BYTES", 9 << 20)
    monkeypatch.setattr(bench, "CASES", {"mla": bench.CASES["deepseek-v3"]})
    monkeypatch.setattr(bench.logging.getLogger("kvconn.engines.sglang"), "level", 0)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert cli.main(["bench", "--sglang", "--repeat=1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert {"kvconn", "file"} < {row["backend"] for row in rows}
    assert all(row["exact"] and row["read_gbps"] > 0 for row in rows)
    assert not list(tmp_path.iterdir())

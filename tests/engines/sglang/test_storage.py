"""SGLang's calls, with real host pools and with backends that SGLang's own factory has made."""

import json
import logging
import os
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers.sglang import NEEDS_SGLANG

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

from kvconn import cli
from kvconn.cli.bench import sglang as bench
from kvconn.cli.child import Child
from kvconn.copy import checksum
from kvconn.copy.codec import format as codec_format
from kvconn.engines.sglang.standalone import create_backend
from kvconn.store import entry
from kvconn.store.backends.base import key_of
from tests.helpers.sglang.models import KEY, save_page
from tests.helpers.sglang.pools import (
    DEFAULT_PAGES,
    Controller,
    make_pool,
    page_digests,
    page_keys,
    slots,
    transfers,
)
from tests.helpers.store.places import place

MLA_LAYOUTS = ("layer_first", "page_first", "page_first_direct")
MHA_LAYOUTS = (*MLA_LAYOUTS, "page_head")
SOURCE_PAGES = [5, 0, 7]
DEST_PAGES = [2, 7, 1]


class Interfaces(NamedTuple):
    """The generation of calls that each side uses."""

    save: str
    load: str


@pytest.fixture(scope="module")
def writer():
    with Child(Controller) as child:
        yield child


@pytest.fixture(scope="module", params=["file", "tmpfs", "redis"])
def options(request, tmp_path_factory, tmpfs):
    if request.param == "tmpfs":
        store = place("file", tmpfs)
    else:
        store = place(request.param, tmp_path_factory.mktemp("store"))
    with store as (options, _):
        yield options


def assert_round_trips(writer, shapes, options, rounds):
    """In each round, save three pages in the writer's process and load them in this one."""
    writer.call("start", shapes, options)
    source = writer.call("digests")
    reader = Controller()
    reader.start(shapes, options)
    expected = reader.digests()
    try:
        for number, interfaces in enumerate(rounds):
            keys = page_keys(3, prompt=os.urandom(8))
            source_pages = [(page + number) % DEFAULT_PAGES for page in SOURCE_PAGES]
            assert writer.call("save", interfaces.save, keys, source_pages)
            assert reader.load(interfaces.load, keys, DEST_PAGES)
            for name in shapes:
                for source_page, dest_page in zip(source_pages, DEST_PAGES, strict=True):
                    assert expected[name][dest_page] != source[name][source_page]
                    expected[name][dest_page] = source[name][source_page]
            assert reader.digests() == expected
        assert reader.backend.clear()
    finally:
        writer.call("stop")
        reader.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [("olmo-2-7b", layout) for layout in MHA_LAYOUTS]
    + [("deepseek-v3", layout) for layout in MLA_LAYOUTS],
    ids="-".join,
)
def test_each_layout_arrives_exactly_whichever_calls_either_side_makes(writer, options, shape):
    rounds = [
        Interfaces(save="v1", load="v1"),
        Interfaces(save="plain", load="v1"),
        Interfaces(save="v1", load="plain"),
    ]
    assert_round_trips(writer, {"kv": shape}, options, rounds)


@pytest.mark.slow
@pytest.mark.parametrize("layout", MLA_LAYOUTS)
def test_window_mamba_and_indexer_pools_arrive_exactly(writer, options, layout):
    shapes = {"kv": ("mla", layout), "swa": ("mha", layout), "indexer": ("indexer", layout)}
    if layout != "layer_first":
        shapes["mamba"] = ("mamba", layout)
        shapes["draft"] = ("narrow-v", layout)
        shapes["state"] = ("mamba with a side state", layout)
    assert_round_trips(writer, shapes, options, [Interfaces(save="v2", load="v2")])


@pytest.mark.slow
def test_pages_arrive_exactly_through_mooncake(writer, tmp_path):
    with place("mooncake", tmp_path) as (options, _):
        rounds = [Interfaces(save="v1", load="v1")]
        assert_round_trips(writer, {"kv": ("deepseek-v3",)}, options, rounds)


def test_many_small_pages_and_a_gap(attach):
    count = 700
    gap = 600
    source = make_pool("mha", pages=count, page_size=1)
    dest = make_pool("mha", pages=count, page_size=1)
    keys = page_keys(count)
    expected = page_digests(source)
    expected[gap] = page_digests(dest)[gap]
    saved_pages = [page for page in range(count) if page != gap]
    saved_keys = [keys[page] for page in saved_pages]
    assert all(attach(source).batch_set_v1(saved_keys, slots(source, saved_pages)))

    backend = attach(dest)
    assert backend.batch_exists(keys) == gap
    hits = backend.batch_get_v1(keys, slots(dest, range(count)))
    assert hits == [page != gap for page in range(count)]
    assert page_digests(dest) == expected

    stats = backend.get_stats()
    assert stats.prefetch_pgs == [count - 1]
    assert stats.prefetch_bandwidth[0] > 0
    assert not backend.get_stats().prefetch_pgs


def test_single_calls_and_wrong_arguments(attach, pool):
    backend = attach(pool)
    key = "../a b"
    page = pool.get_data_page(4)
    assert backend.get(key) is None
    assert not backend.exists(key)
    assert backend.set(key, page)
    assert backend.exists(key)
    found = backend.get(key)
    assert found.dtype == page.dtype
    assert torch.equal(found.view(torch.uint8), page.view(torch.uint8))

    assert backend.batch_get_v1([], torch.empty(0)) == []
    assert backend.batch_exists([]) == 0
    assert backend.batch_get_v1([key], torch.arange(3)) == [False]
    with pytest.raises(ValueError, match="2,304 bytes"):
        backend.get(key, page[1:].clone())
    assert backend.exists(key)


def test_a_pool_whose_pages_have_no_bytes_still_stores_their_keys(attach):
    backend = attach(LogicalHostPool(16, 4))
    keys = page_keys(3)
    assert backend.batch_set_v1(keys[:2], torch.arange(8)) == [True, True]
    assert backend.batch_exists(keys) == 2
    assert backend.batch_get_v1(keys, torch.arange(12)) == [True, True, False]


def test_a_compressed_page_is_passed_over_and_kept(attach, tmp_path):
    pool = make_pool("deepseek-v3", pages=2)
    backend = attach(pool)
    save_page(backend, pool)
    files = list(tmp_path.glob("*/kvconn-*"))
    assert files
    for file in files:
        size = file.stat().st_size - entry.HEADER_BYTES
        kv = torch.randn(size // 2).bfloat16().view(torch.uint8).numpy()
        compressed = codec_format.encode(kv)
        header = entry.Header(
            tokens=1,
            key=key_of(file.name),
            size=size,
            stored_size=len(compressed),
            checksum=checksum.of_bytes(kv),
        )
        file.write_bytes(entry.pack_header(header) + compressed.tobytes())
    assert backend.batch_get_v1([KEY], slots(pool, [0])) == [False]
    assert all(file.exists() for file in files)
    assert not backend.exists(KEY)


@pytest.mark.parametrize("seed", range(12))
def test_hit_policies_agree_with_sglangs_file_backend(attach, tmp_path, seed):
    pools = {
        "kv": make_pool("mla"),
        "swa": make_pool("mha"),
        "mamba": make_pool("mha"),
        "indexer": make_pool("indexer"),
    }
    reference = create_backend("file", pools["kv"], {"file_storage_path": tmp_path})
    ours = attach(pools)
    keys = page_keys(8)
    generator = torch.Generator().manual_seed(seed)
    for name, saved_fraction in {"kv": 0.97, "indexer": 0.95, "swa": 0.8, "mamba": 0.6}.items():
        reference.register_mem_host_pool_v2(pools[name], name)
        pages = [page for page in range(8) if torch.rand(1, generator=generator) < saved_fraction]
        saved_keys = [keys[page] for page in pages]
        for backend in (ours, reference):
            backend.batch_set_v2(transfers({name: pools[name]}, saved_keys, pages))

    indexer = PoolTransfer("indexer")
    window = PoolTransfer("swa", keys=keys[-3:], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    state = PoolTransfer("mamba", keys=keys[-1:], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    for wanted in ([], [indexer], [window], [state], [indexer, window, state]):
        found = ours.batch_exists_v2(keys, wanted)
        expected = reference.batch_exists_v2(keys, wanted)
        assert found.kv_hit_pages == expected.kv_hit_pages
        assert found.restorable_prefix_pages == expected.restorable_prefix_pages
        assert found.extra_pool_hit_pages.items() >= expected.extra_pool_hit_pages.items()


class OnlyPlainMemory(TorchDispatchMode):
    """A context in which torch may neither pin memory nor make a tensor on a GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not kwargs.get("pin_memory")
        assert "pin" not in str(operation)
        assert str(kwargs.get("device") or "cpu") == "cpu"
        return operation(*args, **kwargs)


def test_nothing_is_pinned_and_cuda_is_never_started(attach):
    pools = {"kv": make_pool("mla"), "indexer": make_pool("indexer", "layer_first")}
    for pool in pools.values():
        pool.pin_memory = True  # As in a server, a dummy page would now come from CUDA.
    keys = page_keys(2)
    both_pages = transfers(pools, keys, [0, 1])
    all_moved = {name: [True, True] for name in pools}
    with OnlyPlainMemory():
        backend = attach(pools)
        assert backend.batch_set_v2(both_pages) == all_moved
        assert backend.batch_get_v2(both_pages) == all_moved
        assert backend.get(keys[0]) is not None
    assert not torch.cuda.is_initialized()


@pytest.mark.parametrize(
    ("bad_option", "message"),
    [
        ({"stor": "file:///kv"}, "no option 'stor'; the nearest is 'store'"),
        ({"interface-v1": 1}, "the nearest is 'interface_v1'"),
        ({"store_pin": True}, "no effect in SGLang"),
        ({"store": None}, "needs the option store"),
        ({"timeout": "soon"}, "timeout='soon'"),
    ],
)
def test_a_bad_option_names_its_fix(attach, pool, bad_option, message):
    with pytest.raises(ValueError, match=message):
        attach(pool, bad_option)


def test_sglangs_own_options_are_accepted(attach, pool):
    sglang_options = {
        "prefetch_threshold": 64,
        "prefetch_timeout_base": 2,
        "tp_lcm_size": 8,
        "allocator": "shm",
    }
    save_page(attach(pool, sglang_options | {"timeout": "2S"}), pool)


def test_the_benchmark_moves_every_byte_with_every_backend(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(bench, "PROMPT_BYTES", 9 << 20)
    monkeypatch.setattr(bench, "CASES", {"mla": bench.CASES["deepseek-v3"]})
    # The benchmark silences this logger, and monkeypatch restores it for later tests.
    monkeypatch.setattr(logging.getLogger("kvconn.engines.sglang"), "level", logging.NOTSET)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert cli.main(["bench", "--sglang", "--repeat=1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert {"kvconn", "file"} < {row["backend"] for row in rows}
    for row in rows:
        assert row["exact"]
        assert row["read_gbps"] > 0
    assert not list(tmp_path.iterdir())

"""What is shared and what is not, the options, and the format that later releases must read."""

import hashlib
import importlib
import inspect
import json
import re
import struct
import sys
from operator import attrgetter
from types import ModuleType

import msgpack
import pytest
import torch
from safetensors.torch import save_file
from sglang.srt.runtime_context import get_context

from kvconn.cache.identity import fingerprint
from kvconn.copy import checksum
from kvconn.copy.codec import format as stream
from kvconn.engines.sglang import identity, updates
from kvconn.store import entry
from kvconn.store.backends.base import key_of, name_of
from tests.helpers.sglang.pools import digests, make, names, slots, transfer

(KEY,) = names(1)


def saved(backend, pool):
    assert backend.batch_set_v1([KEY], slots(pool, [1])) == [True]
    return backend


def checkpoint(folder, seed=0, **config):
    folder.mkdir(exist_ok=True)
    weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(seed))
    save_file({"weight": weights}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1e4, **config}))
    return str(folder)


def server(**arguments):
    return get_context().override_server_args(**arguments)


@pytest.mark.parametrize(
    ("pool_changes", "fields"),
    [
        ({"dtype": torch.float16}, {}),
        ({"layout": "page_head"}, {}),
        ({"page_size": 2, "layers": 6}, {}),  # as many bytes
        ({"heads": 4, "widths": (12, 12)}, {}),
        ({}, {"model_name": "other"}),
        ({}, {"model_name": "random-dtype_float8_e5m2"}),
        ({}, {"options": {"store_namespace": "other"}}),
        ({}, {"tp_rank": 1}),
        ({}, {"tp_size": 4}),
        ({}, {"pp_size": 2}),
        ({}, {"attn_cp_size": 2}),
    ],
    ids=str,
)
def test_keys_separate(attach, pool_changes, fields):
    pool = make("mha")
    saved(attach(pool, tp_size=2), pool)
    assert attach(make("mha", pages=2), tp_size=2, dp_rank=1).exists(KEY)
    assert not attach(make("mha", **pool_changes), **{"tp_size": 2} | fields).exists(KEY)


def test_a_latent_is_stored_once_but_states_and_heads_for_each_rank(attach, tmp_path):
    def rank(number, size):
        pools = {"kv": make("mla"), "indexer": make("indexer"), "draft": make("mha")}
        pools["mamba"] = make("mamba", pages=2)
        moves = [transfer(name, pool, [KEY], [1]) for name, pool in pools.items()]
        return attach(pools, tp_rank=number, tp_size=size), moves, pools

    first, moves, theirs = rank(0, 2)
    first.batch_set_v2(moves)
    shared = {"kv": [True], "indexer": [True], "draft": [False], "mamba": [False]}
    for backend, moves, pools in rank(1, 2), rank(0, 4):
        assert backend.batch_get_v2(moves) == shared
        assert digests(pools["kv"])[1] == digests(theirs["kv"])[1]
        before = {file: file.stat().st_ino for file in tmp_path.glob("*/kvconn-*")}
        backend.batch_set_v2(moves[:2])
        assert before == {file: file.stat().st_ino for file in tmp_path.glob("*/kvconn-*")}


def test_a_model_is_its_files_and_not_its_name(attach, tmp_path):
    pool, folder = make("mha"), checkpoint(tmp_path / "model")
    with server(model_path=folder):
        saved(attach(pool, model_name="a-dtype_bfloat16"), pool)
    with server(model_path=checkpoint(tmp_path / "copy", _name_or_path="elsewhere")):
        assert attach(pool, model_name="b-dtype_bfloat16").exists(KEY)
    for changes in {"seed": 1}, {"rope_theta": 5e5}, {"sliding_window": None}:
        with server(model_path=checkpoint(tmp_path / "model", **changes)):
            assert not attach(pool, model_name="a-dtype_bfloat16").exists(KEY)


def test_so_are_its_drafter_adapters_and_scales(attach, tmp_path):
    pool, folder, extra = make("mha"), checkpoint(tmp_path / "model"), tmp_path / "extra"
    for arguments in (
        {"speculative_draft_model_path": str(extra)},
        {"lora_paths": [{"lora_name": "a", "lora_path": str(extra)}]},
        {"quantization_param_path": str(extra / "model.safetensors")},
        {"decrypted_config_file": str(extra / "model.safetensors")},
    ):
        with server(model_path=folder, **arguments):
            checkpoint(extra, 1)
            saved(attach(pool), pool)
            assert attach(pool).exists(KEY)
            checkpoint(extra, 2)
            assert not attach(pool).exists(KEY)


def test_settings_that_change_kv_change_keys(attach, tmp_path):
    pool, folder = make("mha"), checkpoint(tmp_path / "model")
    with server(model_path=folder):
        saved(attach(pool), pool)
        assert set(identity.SETTINGS) <= set(get_context().resolved_server_args_dict())
    for arguments, shared in (
        ({"quantization": "fp8"}, False),
        ({"json_model_override_args": '{"rope_scaling": null}'}, False),
        ({"weight_version": "2"}, False),
        ({"enable_decoder_swa_bounded_replay": True}, False),
        ({"device": "npu"}, False),
        ({"context_length": 512}, True),
    ):
        with server(model_path=folder, **arguments):
            assert attach(pool).exists(KEY) == shared


@pytest.mark.parametrize(
    ("variable", "shared"),
    [
        ("SGLANG_DISABLE_DSA_INDEXER_FUSION", False),
        ("SGLANG_DSV4_KV_LAYOUT", False),
        ("SGLANG_DSA_HIP_DISABLE_PRESHUFFLE", False),
        ("SGLANG_HICACHE_MOONCAKE_REUSE_TE", True),
    ],
)
def test_so_do_variables_that_pick_an_encoding(attach, monkeypatch, variable, shared):
    saved(attach(pool := make("mha")), pool)
    monkeypatch.setenv(variable, "1")
    assert attach(pool).exists(KEY) == shared


def test_a_compressed_page_is_passed_over_and_kept(attach, tmp_path):
    backend = saved(attach(pool := make("deepseek-v3", pages=2)), pool)
    files = list(tmp_path.glob("*/kvconn-*"))
    for file in files:
        kv = torch.randn((file.stat().st_size - 128) // 2).bfloat16().view(torch.uint8).numpy()
        packed = stream.encode(kv)
        header = entry.Header(1, key_of(file.name), len(kv), len(packed), checksum.of_bytes(kv))
        file.write_bytes(entry.pack_header(header) + packed.tobytes())
    assert backend.batch_get_v1([KEY], slots(pool, [0])) == [False]
    assert files and all(file.exists() for file in files) and not backend.exists(KEY)


def test_a_server_whose_weights_cannot_be_found_needs_a_namespace(attach, tmp_path):
    pool = make("mha")
    dummy = {"model_path": checkpoint(tmp_path / "model"), "load_format": "dummy"}
    restored = {"model_path": checkpoint(tmp_path / "base"), "kt_weight_path": "/elsewhere"}
    for arguments in {"model_path": "s3://bucket/model"}, dummy, restored:
        with server(**arguments):
            with pytest.raises(ValueError, match="store_namespace"):
                attach(pool)
            assert not attach(pool, {"store_namespace": "v1"}).exists(KEY)
            saved(attach(pool, {"store_namespace": "v1"}), pool)
            assert attach(pool, {"store_namespace": "v1"}).exists(KEY)


def test_without_a_server_the_name_may_lead_to_the_files(attach, tmp_path, caplog):
    pool, name = make("mha"), checkpoint(tmp_path / "model") + "-dtype_bfloat16"
    saved(attach(pool, model_name=name), pool)
    assert "cannot fingerprint" not in caplog.text
    checkpoint(tmp_path / "model", 1)
    assert not attach(pool, model_name=name).exists(KEY)
    attach(pool, model_name="nowhere")
    assert "cannot fingerprint" in caplog.text


@pytest.mark.parametrize("change", [{"weight_version": "2"}, {"model_path": "/elsewhere"}])
def test_new_weights_neither_take_nor_give(attach, tmp_path, change):
    with server(model_path=checkpoint(tmp_path / "model")):
        backend = attach(pool := make("mha"))
        saved(backend, pool)
        get_context().override("an update", **change)
        assert not backend.exists(KEY) and backend.batch_get_v1([KEY], slots(pool, [1])) == [False]
        assert backend.batch_set_v1(["new"], slots(pool, [1])) == [False]


@pytest.mark.parametrize("writer", updates.WEIGHT_WRITERS)
def test_an_update_counts_even_if_it_fails(attach, monkeypatch, caplog, writer):
    runner = importlib.import_module(updates.RUNNER_MODULE)
    monkeypatch.setattr(updates, "_writer_calls", 0)
    backend = saved(attach(pool := make("mha")), pool)
    assert backend.exists(KEY) and "to watch" not in caplog.text
    with server(), pytest.raises(AttributeError, match="NoneType"):
        attrgetter(writer)(runner)(None)
    assert not backend.exists(KEY)
    with pytest.raises(ValueError, match="earlier weights"):
        attach(pool)


def test_every_method_that_sglang_marks_as_changing_weights_is_watched():
    source = inspect.getsource(importlib.import_module(updates.RUNNER_MODULE).WeightUpdater)
    marked = re.findall(r"@_in_weight_scope\s+def (\w+)", source)
    assert marked and {f"WeightUpdater.{name}" for name in marked} <= set(updates.WEIGHT_WRITERS)


def test_an_sglang_whose_updates_cannot_be_watched_gets_a_warning(attach, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, updates.RUNNER_MODULE, ModuleType("moved"))
    saved(attach(pool := make("mha")), pool)
    assert "Send a new weight_version" in caplog.text


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"stor": "file:///kv"}, "no option 'stor'; the nearest is 'store'"),
        ({"interface-v1": 1}, "the nearest is 'interface_v1'"),
        ({"store_pin": True}, "no effect in SGLang"),
        ({"store": None}, "needs the option store"),
        ({"timeout": "soon"}, "timeout='soon'"),
    ],
)
def test_a_bad_option_names_its_fix(attach, options, error):
    with pytest.raises(ValueError, match=error):
        attach(make("mha"), options)


def test_sglangs_own_keys_pass(attach):
    own = {"prefetch_threshold": 64, "prefetch_timeout_base": 2, "tp_lcm_size": 8}
    saved(attach(pool := make("mha"), own | {"allocator": "shm", "timeout": "2S"}), pool)


def test_the_format_is_as_documented(attach, tmp_path):
    """Worked out from docs/format.md. A change here orphans what users have stored."""

    def h(data):
        return hashlib.sha256(data).digest()

    def field(value):
        text = json.dumps(value)
        return text if len(text) <= 64 else "#" + h(text.encode()).hex()[:32]

    folder = checkpoint(tmp_path / "model")
    model = {
        "weights": "",
        "sglang": "1.0",
        "cache_dtype": "bfloat16",
        "model.weights": fingerprint(folder),
        "model.config": '{"rope_theta": 10000.0}',
        "overrides": "{}",
        "dtype": "auto",
        "kv_cache_dtype": "auto",
        "qsa_indexer_dtype": "auto",
        "dsv4_attn_backend": "auto",
        "model_config_parser": "auto",
        "model_impl": "auto",
        "weight_version": "default",
    }
    packed = msgpack.packb(sorted((name, field(value)) for name, value in model.items()))
    root = h(b"kvconn store 1" + h(h(packed)) + h(b"ours") + h(b"") + h(b"pages"))
    form = (
        '[{"dtype": "torch.bfloat16", "end_layer": "32", "head_dim": "128", "head_num": "32", '
        '"layer_num": "32", "layout": "layer_first", "pool": "kv", '
        '"shard": "tp 1/2 cp 0/1 dcp 0/1 pp 0/1", "span": "12", "start_layer": "0", '
        '"v_head_dim": "128"}, 6291456]'
    )
    pool, fields = make("olmo-2-7b", "layer_first", pages=2), {"tp_rank": 1, "tp_size": 2}
    with server(model_path=folder):
        options = {"store_namespace": "ours"}
        saved(attach(pool, options, model_name="any-dtype_bfloat16", **fields), pool)
    page = pool.get_data_page(12).view(torch.uint8).numpy().tobytes()
    for number, kv in enumerate([page[: 4 << 20], page[4 << 20 :]]):
        key = root[:8] + h(root + h(form.encode()) + struct.pack("<I", number) + KEY.encode())[8:]
        data = (tmp_path / "kvconn-store" / name_of(key)).read_bytes()
        header = struct.pack("<8sHHI32sQQ", b"KVCONN\r\n", 1, 0, 1, key, len(kv), len(kv))
        assert data[:64] == header and data[128:] == kv

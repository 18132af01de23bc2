"""Which engines share pages and which do not, and the keys that later releases must still find."""

import hashlib
import json
import struct

import msgpack
import pytest
import torch

from tests.helpers.sglang import NEEDS_SGLANG

pytest.importorskip("sglang", reason=NEEDS_SGLANG)

from sglang.srt.runtime_context import get_context

from kvconn.cache.identity import fingerprint
from kvconn.engines.sglang import identity
from kvconn.store.backends.base import name_of
from tests.helpers.sglang.models import KEY, in_server, save_page, write_model
from tests.helpers.sglang.pools import make_pool, page_digests, transfers


@pytest.mark.parametrize(
    ("pool_changes", "config_changes"),
    [
        ({"dtype": torch.float16}, {}),
        ({"layout": "page_head"}, {}),
        ({"page_size": 2, "layers": 6}, {}),  # Such a page has as many bytes.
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
def test_another_pool_or_config_has_other_keys(attach, pool, pool_changes, config_changes):
    config = {"tp_size": 2}
    save_page(attach(pool, **config), pool)
    assert attach(make_pool("mha", pages=2), dp_rank=1, **config).exists(KEY)
    changed = attach(make_pool("mha", **pool_changes), **config | config_changes)
    assert not changed.exists(KEY)


def test_a_latent_is_stored_once_but_states_and_heads_for_each_rank(attach, tmp_path):
    def make_pools():
        return {
            "kv": make_pool("mla"),
            "indexer": make_pool("indexer"),
            "draft": make_pool("mha"),
            "mamba": make_pool("mamba", pages=2),
        }

    def inodes():
        return {file: file.stat().st_ino for file in tmp_path.glob("*/kvconn-*")}

    source = make_pools()
    attach(source, tp_rank=0, tp_size=2).batch_set_v2(transfers(source, [KEY], [1]))
    for shard in ({"tp_rank": 1, "tp_size": 2}, {"tp_rank": 0, "tp_size": 4}):
        dest = make_pools()
        backend = attach(dest, **shard)
        hits = backend.batch_get_v2(transfers(dest, [KEY], [1]))
        assert hits == {"kv": [True], "indexer": [True], "draft": [False], "mamba": [False]}
        assert page_digests(dest["kv"])[1] == page_digests(source["kv"])[1]

        before = inodes()
        replicated = {"kv": dest["kv"], "indexer": dest["indexer"]}
        backend.batch_set_v2(transfers(replicated, [KEY], [1]))
        assert inodes() == before


@pytest.mark.slow
def test_a_model_is_known_by_its_files_and_not_by_its_name(attach, pool, tmp_path):
    with in_server(model_path=write_model(tmp_path / "model")):
        save_page(attach(pool, model_name="a-dtype_bfloat16"), pool)
    with in_server(model_path=write_model(tmp_path / "copy", _name_or_path="elsewhere")):
        assert attach(pool, model_name="b-dtype_bfloat16").exists(KEY)
    for changes in ({"seed": 1}, {"rope_theta": 5e5}, {"sliding_window": None}):
        with in_server(model_path=write_model(tmp_path / "model", **changes)):
            assert not attach(pool, model_name="a-dtype_bfloat16").exists(KEY)


@pytest.mark.slow
def test_draft_models_loras_and_scales_are_known_by_their_files(attach, pool, tmp_path):
    model_path = write_model(tmp_path / "model")
    extra = tmp_path / "extra"
    for arguments in (
        {"speculative_draft_model_path": str(extra)},
        {"lora_paths": [{"lora_name": "a", "lora_path": str(extra)}]},
        {"quantization_param_path": str(extra / "model.safetensors")},
        {"decrypted_config_file": str(extra / "model.safetensors")},
    ):
        with in_server(model_path=model_path, **arguments):
            write_model(extra, seed=1)
            save_page(attach(pool), pool)
            assert attach(pool).exists(KEY)
            write_model(extra, seed=2)
            assert not attach(pool).exists(KEY)


@pytest.mark.slow
def test_settings_that_change_kv_change_keys(attach, pool, tmp_path):
    model_path = write_model(tmp_path / "model")
    with in_server(model_path=model_path):
        save_page(attach(pool), pool)
        assert set(identity.SETTINGS) <= set(get_context().resolved_server_args_dict())
    for arguments, shared in (
        ({"quantization": "fp8"}, False),
        ({"json_model_override_args": '{"rope_scaling": null}'}, False),
        ({"weight_version": "2"}, False),
        ({"enable_decoder_swa_bounded_replay": True}, False),
        ({"device": "npu"}, False),
        ({"context_length": 512}, True),
    ):
        with in_server(model_path=model_path, **arguments):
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
def test_variables_that_choose_an_encoding_change_keys(attach, pool, monkeypatch, variable, shared):
    save_page(attach(pool), pool)
    monkeypatch.setenv(variable, "1")
    assert attach(pool).exists(KEY) == shared


@pytest.mark.slow
def test_a_server_whose_weights_cannot_be_found_needs_a_namespace(attach, pool, tmp_path):
    namespace = {"store_namespace": "v1"}
    for arguments in (
        {"model_path": "s3://bucket/model"},
        {"model_path": write_model(tmp_path / "model"), "load_format": "dummy"},
        {"model_path": write_model(tmp_path / "base"), "kt_weight_path": "/elsewhere"},
    ):
        with in_server(**arguments):
            with pytest.raises(ValueError, match="store_namespace"):
                attach(pool)
            assert not attach(pool, namespace).exists(KEY)
            save_page(attach(pool, namespace), pool)
            assert attach(pool, namespace).exists(KEY)


def test_without_a_server_the_name_may_lead_to_the_files(attach, pool, tmp_path, caplog):
    caplog.set_level("WARNING", "kvconn.engines.sglang")  # The benchmark's test raises that level.
    name = write_model(tmp_path / "model") + "-dtype_bfloat16"
    save_page(attach(pool, model_name=name), pool)
    assert "cannot fingerprint" not in caplog.text
    write_model(tmp_path / "model", seed=1)
    assert not attach(pool, model_name=name).exists(KEY)
    attach(pool, model_name="nowhere")
    assert "cannot fingerprint" in caplog.text


def sha256(data):
    return hashlib.sha256(data).digest()


def documented_root(model, namespace):
    """Work out a model's root hash from docs/format.md alone."""
    fields = []
    for name, value in model.items():
        text = json.dumps(value)
        if len(text) > 64:
            text = "#" + sha256(text.encode()).hex()[:32]
        fields.append((name, text))
    model_digest = sha256(msgpack.packb(sorted(fields)))
    parts = [model_digest, namespace.encode(), b"", b"pages"]
    return sha256(b"kvconn store 1" + b"".join(sha256(part) for part in parts))


@pytest.mark.slow
def test_the_format_is_as_documented(attach, tmp_path):
    """If this test has to change, users lose the pages that they have stored."""
    model_path = write_model(tmp_path / "model")
    pool = make_pool("olmo-2-7b", "layer_first", pages=2)
    with in_server(model_path=model_path):
        options = {"store_namespace": "ours"}
        backend = attach(pool, options, model_name="any-dtype_bfloat16", tp_rank=1, tp_size=2)
        save_page(backend, pool)

    model = {
        "weights": "",
        "sglang": "1.0",
        "cache_dtype": "bfloat16",
        "model.weights": fingerprint(model_path),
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
    page_format = (
        '[{"dtype": "torch.bfloat16", "end_layer": "32", "head_dim": "128", "head_num": "32", '
        '"layer_num": "32", "layout": "layer_first", "pool": "kv", '
        '"shard": "tp 1/2 cp 0/1 dcp 0/1 pp 0/1", "span": "12", "start_layer": "0", '
        '"v_head_dim": "128"}, 6291456]'
    )
    root = documented_root(model, "ours")
    page = pool.get_data_page(pool.page_size).view(torch.uint8).numpy().tobytes()
    for number, kv in enumerate([page[: 4 << 20], page[4 << 20 :]]):
        hashed = root + sha256(page_format.encode()) + struct.pack("<I", number) + KEY.encode()
        key = root[:8] + sha256(hashed)[8:]
        data = (tmp_path / "kvconn-store" / name_of(key)).read_bytes()
        header = struct.pack("<8sHHI32sQQ", b"KVCONN\r\n", 1, 0, 1, key, len(kv), len(kv))
        assert data[:64] == header
        assert data[128:] == kv

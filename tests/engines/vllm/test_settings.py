"""Which of vLLM's settings, and which files beside the weights, make two engines different."""

import dataclasses
import logging
import os
import re
import typing

import pytest

pytest.importorskip("vllm")

from vllm import envs
from vllm.config import CacheConfig, VllmConfig

from kvconn.cache.identity import media_digest, model_digest
from kvconn.engines.vllm import compat, identity
from tests.helpers.models import random_prompt
from tests.helpers.vllm import versions
from tests.helpers.vllm.configs import LLAMA, LLAVA, engine_config, write_model
from tests.helpers.vllm.rig_kinds import PLAIN

pytestmark = pytest.mark.slow

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
RELEASED_FIELDS = {"weights", "dtype", "cache_dtype", "quantization", "drafter"}


@pytest.fixture
def llama(tmp_path):
    return write_model(tmp_path / "llama")


@pytest.fixture
def llava(tmp_path):
    return write_model(tmp_path / "llava", LLAVA)


def identity_of(folder, **arguments):
    return identity.engine_identity(engine_config(folder, **arguments))


def new_fields(fields):
    """Return the names of the fields that the first release did not have, but for the version."""
    names = {name for name in fields if not name.startswith("config.")}
    return names - RELEASED_FIELDS - compat.version_fields().keys()


def dataclasses_in(annotation):
    if dataclasses.is_dataclass(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from dataclasses_in(argument)


def field_names(cls, prefix=""):
    """Yield the name of every field of a config class, and of the sections within it."""
    for field in dataclasses.fields(cls):
        name = prefix + field.name
        yield name
        if name in identity.CATALOG.sections:
            for section in dataclasses_in(field.type):
                yield from field_names(section, f"{name}.")


def installed_names():
    return {*field_names(VllmConfig), *envs.environment_variables}


@pytest.mark.quick
def test_every_field_and_variable_of_the_installed_vllm_is_listed():
    """If this fails, read what each new name does, and put it in settings.toml."""
    assert identity.CATALOG.unlisted(installed_names()) == []


@versions.since(compat.NEWEST)
def test_every_listed_name_is_one_of_a_supported_vllm():
    older_words = set()
    for version in compat.SUPPORTED[:-1]:
        package = versions.folder(version) / "vllm"
        for file in [package / "envs.py", *package.glob("config/*.py")]:
            older_words.update(re.findall(r"\w+", file.read_text()))
    in_dicts = ("additional_config.", "load_config.model_loader_extra_config.")
    listed = {name.partition("=")[0] for name in identity.CATALOG.kinds}
    others = {name for name in listed - installed_names() if not name.startswith(in_dicts)}
    assert {name for name in others if name.split(".")[-1] not in older_words} == set()


@pytest.mark.parametrize(
    ("common", "ours", "theirs"),
    [
        ({"enable_lora": True}, {}, {"enable_mixed_moe_lora_format": True}),
        ({"enable_lora": True}, {}, {"lora_dtype": "float16"}),
        (
            {"quantization": "online"},
            {"quantization_config": {"linear": "fp8_per_tensor"}},
            {"quantization_config": {"linear": "fp8_per_block"}},
        ),
        ({"quantization": "fp8_per_tensor"}, {}, {"quantization_config": {"ignore": ["*k_proj"]}}),
        ({}, {}, {"model_impl": "transformers"}),
        ({}, {}, {"load_format": "pt"}),
        ({}, {"additional_config": {"new": 1}}, {"additional_config": {"new": 2}}),
    ],
    ids=str,
)
def test_settings_that_change_kv_count(llama, common, ours, theirs):
    digest = model_digest(identity_of(llama, **common, **theirs))
    assert digest == model_digest(identity_of(llama, **common, **theirs))
    assert digest != model_digest(identity_of(llama, **common, **ours))


def test_the_settings_of_the_media_encoder_count(llava, tmp_path):
    def with_scales(name, text):
        (tmp_path / name).write_text(text)
        return {"mm_encoder_attn_dtype": "fp8", "mm_encoder_fp8_scale_path": str(tmp_path / name)}

    different = [
        {},
        {"mm_encoder_attn_dtype": "fp8"},
        {"video_pruning_rate": 0.5},
        with_scales("scales", '{"q": 1}'),
        with_scales("other scales", '{"q": 2}'),
    ]
    digests = [model_digest(identity_of(llava, **arguments)) for arguments in different]
    assert len(set(digests)) == len(different)
    assert model_digest(identity_of(llava, **with_scales("copy", '{"q": 2}'))) == digests[-1]


@pytest.mark.parametrize(
    "arguments",
    [
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "nnodes": 4, "node_rank": 1},
        {"data_parallel_size": 2, "data_parallel_rpc_port": 1234, "seed": 5},
        {"block_size": 32, "max_num_seqs": 3, "max_num_batched_tokens": 99, "max_model_len": 512},
        {"enforce_eager": True, "gpu_memory_utilization": 0.5, "enable_prefix_caching": False},
        {"attention_backend": "TRITON_ATTN", "gdn_prefill_backend": "triton", "model_impl": "vllm"},
        {"load_format": "safetensors", "model_loader_extra_config": {"num_threads": 2}},
        {"enable_lora": True, "max_lora_rank": 64, "served_model_name": "other"},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
    ids=str,
)
def test_harmless_settings_leave_the_released_identity(llama, arguments):
    plain = identity_of(llama)
    assert new_fields(plain) == set()
    assert identity_of(llama, **arguments) == plain


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        (LLAVA, {}),
        (LLAMA | {"quantization_config": FP8}, {}),
        (LLAMA, {"kv_cache_dtype": "turboquant_k8v4"}),
        (LLAMA, {"quantization": "fp8_per_tensor"}),
    ],
    ids=["llava", "quantized", "skipped layers", "shorthand"],
)
def test_what_vllm_fills_in_by_itself_adds_no_field(tmp_path, config, arguments):
    assert new_fields(identity_of(write_model(tmp_path, config), **arguments)) == set()


def test_a_field_of_a_later_vllm_counts_unless_it_is_at_its_default(llama, caplog):
    @dataclasses.dataclass
    class LaterCacheConfig(CacheConfig):
        password: str = "none"

    caplog.set_level(logging.INFO)
    config = engine_config(llama)
    plain = identity.engine_identity(config)
    config.cache_config.__class__ = LaterCacheConfig
    assert identity.engine_identity(config) == plain
    config.cache_config.password = "hunter2"
    changed = identity.engine_identity(config)
    assert new_fields(changed) == {"settings.cache_config.password"}
    assert "settings.cache_config.password=#" in caplog.text
    assert "hunter2" not in caplog.text + str(changed)


@pytest.mark.parametrize(
    ("name", "value", "counts"),
    [
        ("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1", True),
        ("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "0", False),
        ("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", "INT4", True),
        ("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", "INT8", False),
        pytest.param("VLLM_ROCM_USE_AITER_FP4BMM", "1", True, marks=versions.since("0.33")),
        ("VLLM_KIMI_K3_AUX_ATTN_RES_STREAM", "1", True),
        ("VLLM_OF_A_LATER_VERSION", "on", True),
        ("VLLM_OF_A_LATER_VERSION", "off", False),
        ("VLLM_API_KEY", "secret", False),
        ("VLLM_SERVICE_PORT", "8000", False),  # Kubernetes sets this, and vLLM does not read it.
    ],
)
def test_environment_variables(llama, monkeypatch, name, value, counts):
    later = "VLLM_OF_A_LATER_VERSION"
    monkeypatch.setitem(envs.environment_variables, later, lambda: os.getenv(later, "off"))
    config = engine_config(llama)
    plain = identity.engine_identity(config)
    monkeypatch.setenv(name, value)
    assert (identity.engine_identity(config) != plain) == counts
    assert os.environ[name] == value


def test_an_unknown_file_beside_the_weights_counts(llama):
    plain = identity_of(llama)
    (llama / "README.md").write_text("a model")
    assert identity_of(llama) == plain
    (llama / "mask_embedding.pt").write_bytes(os.urandom(64))
    assert new_fields(identity_of(llama)) == {"files.mask_embedding.pt"}


@versions.since("0.35")
def test_a_models_own_code_counts_only_where_it_runs(llama):
    """vLLM runs a Llama through transformers, which prefers a class that the config names."""
    (llama / "modeling_own.py").write_text("")
    assert new_fields(identity_of(llama, trust_remote_code=True)) == set()
    write_model(llama, LLAMA | {"auto_map": {"AutoModel": "modeling_own.Model"}})
    assert new_fields(identity_of(llama)) == set()
    assert new_fields(identity_of(llama, trust_remote_code=True)) == {"files.modeling_own.py"}


def test_the_media_processors_files_count_for_media_and_leave_the_keys_of_text(llava):
    identities = [identity_of(llava)]
    for mean in 0.4, 0.5:
        (llava / "preprocessor_config.json").write_text(f'{{"image_mean": {mean}}}')
        identities.append(identity_of(llava))
    assert len(set(map(model_digest, identities))) == 1
    assert len(set(map(media_digest, identities))) == 3


def test_a_decoder_with_another_setting_loads_nothing_and_says_why(rig, caplog):
    caplog.set_level(logging.INFO)
    lora = {"enable_lora": True}
    mixed_format = lora | {"enable_mixed_moe_lora_format": True}
    prefiller = rig(dataclasses.replace(PLAIN, arguments=lora))
    alike = rig(PLAIN)
    unlike = rig(dataclasses.replace(PLAIN, arguments=mixed_format))
    prompt = random_prompt(100, 0)
    assert alike.decode(prompt, prefiller.prefill(prompt)) == 99
    assert unlike.decode(prompt, prefiller.prefill(prompt)) == 0

    setting = "settings.lora_config.enable_mixed_moe_lora_format"
    assert f"{setting} is unset there and true here" in caplog.text
    assert "'kvconn: identity'" in caplog.text
    lines = [line for line in caplog.messages if line.startswith("kvconn: identity")]
    assert [f"{setting}=true" in line for line in lines] == [False, False, True]

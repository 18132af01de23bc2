"""What a vLLM engine's KV depends on: its version, its weights, its model's files and its settings.

Two engines share KV only if their identities are equal. Store keys are made from the identity, so
its fields must not change. A field that is None is left out. settings.toml says which settings
count, and why the others do not.
"""

import logging
import os
from pathlib import Path

from vllm import envs
from vllm.config.quantization import resolve_quantization_config

from kvconn.cache.identity import file_digest, fingerprint, model_identity
from kvconn.config.options import Options
from kvconn.engines.hf_hub import local_folder
from kvconn.engines.model_files import file_fields, has_own_code, media_fields
from kvconn.engines.settings import REQUIRED, Catalog, log_identity
from kvconn.engines.vllm import compat

log = logging.getLogger(__name__)

CATALOG = Catalog.read(Path(__file__).with_name("settings.toml"))


def engine_identity(config: compat.VllmConfig) -> dict[str, str]:
    """Return the fields that a prefiller and a decoder must have in common, and log them."""
    identity = compat.version_fields()
    identity |= _model_fields(config)
    identity |= _setting_fields(config)
    identity |= _variable_fields()
    identity |= _file_fields(config)
    log_identity(identity)
    return identity


def _model_fields(config: compat.VllmConfig) -> dict[str, str]:
    """Return the fields for the settings that count by what they decide, and not as given."""
    model = config.model_config
    hf_config = compat.config_as_given(model)
    dtype = str(model.dtype).removeprefix("torch.")
    cache_dtype = config.cache_config.cache_dtype
    cache_dtype_aliases = {"auto": dtype, "fp8": "fp8_e4m3"}
    weights = _fingerprint(config, model)
    multimodal = model.multimodal_config
    lora = config.lora_config
    encoder_scales = multimodal.mm_encoder_fp8_scale_path if multimodal else None
    return model_identity(
        hf_config,
        weights or "unknown",
        weights_name=None if weights else f"{_weights_name(model)}@{model.revision}",
        dtype=dtype,
        cache_dtype=cache_dtype_aliases.get(cache_dtype, cache_dtype),
        quantization=model.quantization,
        drafter=_drafter_identity(config),
        windows_off=model.disable_sliding_window or None,
        runner=None if model.runner_type == "generate" else model.runner_type,
        image_processing=multimodal.mm_processor_kwargs if multimodal else None,
        encoder_scales=file_digest(Path(encoder_scales)) if encoder_scales else None,
        adapted_modules=lora.target_modules if lora else None,
        # LongRoPE picks its factors by the engine's length limit.
        max_model_len=model.max_model_len if "longrope" in str(hf_config) else None,
    )


def _setting_fields(config: compat.VllmConfig) -> dict[str, str]:
    model = config.model_config
    # vLLM fills these in from other settings, which already count.
    defaults: dict[str, object] = {"lora_config.lora_dtype": model.dtype}
    if model.quantization_config:
        implied = resolve_quantization_config(model.quantization, None)
        defaults["model_config.quantization_config"] = implied
    return CATALOG.identity_fields(config, defaults)


def _variable_fields() -> dict[str, str]:
    """Describe the environment variables that are set and that vLLM declares.

    The prefix VLLM_ is no guide, since Kubernetes sets many such variables for a service "vllm".
    """
    values = {}
    defaults = {}
    for name in envs.environment_variables:
        if name in os.environ and CATALOG.may_count(name):
            values[name] = envs.environment_variables[name]()
            defaults[name] = _default_of_variable(name)
    return CATALOG.identity_fields(values, defaults)


def _default_of_variable(name: str) -> object:
    """vLLM keeps a variable's default inside the function that reads it, so this hides it once."""
    text = os.environ.pop(name)
    try:
        return envs.environment_variables[name]()
    except (KeyError, TypeError, ValueError):
        return REQUIRED
    finally:
        os.environ[name] = text


def _file_fields(config: compat.VllmConfig) -> dict[str, str]:
    model = config.model_config
    if config.load_config.load_format == "dummy":
        return {}
    try:
        folder = local_folder(model.model, model.revision, config.load_config.download_dir)
    except ValueError:  # `_fingerprint` has warned that the model is known only by its name.
        return {}
    may_run_code = model.trust_remote_code and model.using_transformers_backend()
    fields = file_fields(folder, runs_code=may_run_code and has_own_code(folder))
    if model.multimodal_config:
        fields |= media_fields(folder)
    return fields


def store_identity(
    identity: dict[str, str], config: compat.VllmConfig, options: Options
) -> dict[str, str]:
    """Extend an engine's identity for a store.

    This refuses any setting under which a key could stand for other KV in another process.
    """
    if not config.model_config.is_prefix_caching_supported:
        raise ValueError("this model cannot reuse a prefix; remove kvconn's option store")
    weights_come_later = config.load_config.load_format == "dummy" and config.weight_transfer_config
    weights_unknown = weights_come_later or "weights_name" in identity
    if weights_unknown and not options.store_namespace:
        raise ValueError(
            "kvconn cannot fingerprint these weights, so a store could serve another version's "
            "KV. Set the option store_namespace to a name for exactly these weights."
        )
    return identity | {"vllm": compat.minor_version()}  # Keys have always had this field.


def lookahead(config: compat.VllmConfig) -> int:
    """Return how many of the following tokens a drafter's KV at a position depends on."""
    return int(max(config.num_prefill_lookahead_tokens, compat.hash_lookahead(config)))


def has_drafter(config: compat.VllmConfig) -> bool:
    """Return whether speculative decoding uses a draft model, whose layers are in the cache too."""
    speculative = config.speculative_config
    if speculative is None:
        return False
    return "ngram" not in speculative.method and speculative.method != "suffix"


def _drafter_identity(config: compat.VllmConfig) -> str | None:
    speculative = config.speculative_config
    if speculative is None or not has_drafter(config):
        return None
    model = speculative.draft_model_config
    weights = None
    if model:
        weights = _fingerprint(config, model) or model.model
    return f"{speculative.method}, lookahead {lookahead(config)}, {weights}"


def _weights_name(model: compat.ModelConfig) -> str:
    return model.model_weights or model.model


def _fingerprint(config: compat.VllmConfig, model: compat.ModelConfig) -> str | None:
    """Identify a model's weights by their content, or return None if they cannot be read."""
    load = config.load_config
    if load.load_format == "dummy":  # Each rank draws its own shard, so the TP size matters.
        return f"dummy, seed {model.seed}, TP {config.parallel_config.tensor_parallel_size}"
    name = _weights_name(model)
    try:
        return fingerprint(local_folder(name, model.revision, load.download_dir))
    except (OSError, ValueError) as error:
        log.warning(
            "kvconn: cannot fingerprint the weights (%s), so peers are matched by the name %r. "
            "Make sure that it means the same weights on every engine.",
            error,
            name,
        )
        return None

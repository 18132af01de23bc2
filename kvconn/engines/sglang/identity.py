"""The identity of an SGLang engine: everything outside its host pools that its KV depends on.

SGLang gives a storage backend only the model's served name, so the rest is read from the server's
arguments and from the environment. Stored keys depend on every field here, and on its name; see
docs/format.md. settings.toml says which arguments count, and why the others do not.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_context
from sglang.version import __version__

from kvconn.cache.identity import INCIDENTAL, fingerprint, model_identity
from kvconn.engines.hf_hub import local_folder
from kvconn.engines.model_files import file_fields, has_own_code, read_config
from kvconn.engines.settings import Catalog, log_identity

log = logging.getLogger(__name__)

CATALOG = Catalog.read(Path(__file__).with_name("settings.toml"))

# These arguments are in the identity even at their defaults, as the first release had them.
SETTINGS = (
    "dtype",
    "kv_cache_dtype",
    "indexer_kv_cache_dtype",
    "qsa_indexer_dtype",
    "mamba_ssm_dtype",
    "enable_fp4_indexer",
    "enable_dsa_fp4_indexer",
    "enable_deepseek_v4_fp4_indexer",
    "enable_dsa_fused_indexer",
    "enable_flashindexer",
    "enable_decoder_swa_bounded_replay",
    "dsv4_attn_backend",
    "dllm_algorithm",
    "model_config_parser",
    "quantization",
    "modelopt_quant",
    "model_impl",
    "is_embedding",
    "training_free_loop",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "mm_process_config",
    "lora_target_modules",
    "weight_version",
    "speculative_algorithm",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_model_quantization",
)
# SGLang also chooses encodings by environment variable. It has a thousand variables, and sets many
# of them itself, so they are matched by name. Matching one too many only costs some hits.
VARIABLES = re.compile(
    r"SGLANG_\w*(LAYOUT|KV_FORMAT|KVCACHE|DTYPE|INDEX|SHUFFLE|FP8|FP4|QUANT|ROPE|AITER)\w*"
    r"|SGLANG_(SIMULATE_\w+_EXPERTS|SKIP_SOFTMAX_\w+|MINICPM_\w*DENSE\w*|\w+_BYPASS_TOPK)"
    r"|SGLANG_(EXTERNAL_MODEL_PACKAGE|DISABLED_MODEL_ARCHS|INT4_WEIGHT|EXPERT_PACK_PATH)"
)
# The arguments that name a file whose content changes KV, by the file's role.
FILES = {
    "scales": "quantization_param_path",
    "config": "decrypted_config_file",
    "drafter config": "decrypted_draft_config_file",
    "diffusion config": "dllm_algorithm_config",
}
CONFIG_FILES = ("config.json", "params.json", "adapter_config.json", "hf_quant_config.json")

# With any of these load formats or arguments, the weights that run are not those in the folder.
EXTERNAL_LOAD_FORMATS = ("dummy", "remote", "remote_instance", "flash_rl", "private")
EXTERNAL_WEIGHT_ARGUMENTS = (
    "checkpoint_engine_wait_weights_before_ready",
    "modelopt_checkpoint_restore_path",
    "kt_weight_path",
)

# SGLang's cache controller appends the cache's dtype to the served name.
_MODEL_NAME = re.compile(r"(?P<name>.*?)-?(?:dtype_(?P<cache_dtype>\w+))?", re.DOTALL)

ServerArguments = Mapping[str, Any]


class _WeightSource(NamedTuple):
    """Where the server takes one set of weights from: the model's, a draft model's or a LoRA's."""

    name: str  # A path, or a name on the Hugging Face hub.
    revision: str | None
    load_format: str
    replaced: bool = False  # Whether other weights take the place of those that are loaded.


def engine_identity(model_name: str | None, namespace: str) -> dict[str, str]:
    """Return this engine's identity. `namespace` is the option store_namespace.

    If a server's weights cannot be known, only a namespace can stand for them, and without one this
    raises ValueError.
    """
    match = _MODEL_NAME.fullmatch(model_name or "")
    assert match  # Every part of the pattern may be empty.
    environment = _environment_fields(match["cache_dtype"])
    context = get_context()
    if context.is_config_namespace_published("model"):
        args = context.resolved_server_args_dict()
        _refuse_late_attachment(args, namespace)
        identity = _server_identity(args, namespace, environment)
    else:
        model = _model_without_server(match["name"])
        identity = model_identity({}, "", model=model, **environment)
    log_identity(identity)
    return identity


def handoff_identity(cache_dtype: str, namespace: str) -> dict[str, str]:
    """Return the identity of a server that is starting, for hand-offs. It may raise likewise."""
    args = get_context().resolved_server_args_dict()
    identity = _server_identity(args, namespace, _environment_fields(cache_dtype))
    if namespace:
        identity["store_namespace"] = namespace
    log_identity(identity)
    return identity


def _server_identity(
    args: ServerArguments, namespace: str, environment: Mapping[str, str | None]
) -> dict[str, str]:
    identity = model_identity({}, "", **_server_fields(args, namespace), **environment)
    return identity | _setting_fields(args) | _file_fields(args)


def _setting_fields(args: ServerArguments) -> dict[str, str]:
    # The class is not imported, because that would load most of SGLang outside a server too.
    arguments_class = type(get_context().server_args)
    defaults = arguments_class(model_path="").resolved_dict()
    settings = dict(args)
    loader = args["model_loader_extra_config"] or {}
    if isinstance(loader, str):  # The catalog lists its keys one by one.
        loader = json.loads(loader)
    settings["model_loader_extra_config"] = loader
    return CATALOG.identity_fields(settings, defaults)


def _file_fields(args: ServerArguments) -> dict[str, str]:
    """Describe the other files beside the model's weights.

    Those of the media processor are left out, since SGLang names an image by its processed pixels.
    """
    try:
        folder = local_folder(args["model_path"], args["revision"], args["download_dir"])
    except ValueError:  # A namespace stands for this model.
        return {}
    runs_code = (
        args["trust_remote_code"] and has_own_code(folder) and _uses_transformers(args, folder)
    )
    return file_fields(folder, runs_code, covered=CONFIG_FILES)


def _uses_transformers(args: ServerArguments, folder: Path) -> bool:
    """Return whether transformers runs the model, as it does if SGLang has no code for it."""
    if args["model_impl"] != "auto":
        return bool(args["model_impl"] == "transformers")
    # A server has imported this already. Anywhere else, that would take many seconds.
    from sglang.srt.models.registry import ModelRegistry

    architectures = read_config(folder).get("architectures") or ()
    return not any(ModelRegistry.is_arch_supported(name) for name in architectures)


def _environment_fields(cache_dtype: str | None) -> dict[str, str | None]:
    # A new minor version of SGLang may change what a page holds, or how it is named.
    minor_version = ".".join(__version__.split(".")[:2])
    fields = {"sglang": minor_version, "cache_dtype": cache_dtype}
    for variable, value in os.environ.items():
        if VARIABLES.fullmatch(variable):
            fields[variable] = value
    fields["hip"] = "yes" if torch.version.hip else None  # AMD's GPUs encode fp8 differently.
    return fields


def _refuse_late_attachment(args: ServerArguments, namespace: str) -> None:
    started_without_storage = (
        args["enable_hierarchical_cache"] and not args["hicache_storage_backend"]
    )
    if started_without_storage and not namespace:
        raise ValueError(
            "kvconn is being attached to a running server, whose weights may no longer be those "
            "in its model's files. Start the server with kvconn, or set the option "
            "store_namespace to a name for exactly these weights."
        )


def _server_fields(args: ServerArguments, namespace: str) -> dict[str, object]:
    fields: dict[str, object] = {setting: args.get(setting) or None for setting in SETTINGS}
    for role, source in _weight_sources(args).items():
        fields[role] = _describe_weights(source, args["download_dir"], namespace)
    fields["overrides"] = _canonical_json(args["json_model_override_args"] or "{}")
    fields["device"] = None if args["device"] == "cuda" else args["device"]
    for role, argument in FILES.items():
        if args[argument]:
            content = Path(args[argument]).read_bytes()
            fields[f"{role} file"] = hashlib.sha256(content).hexdigest()
    if "longrope" in str(fields):  # LongRoPE chooses its factors by the engine's length limit.
        fields["context_length"] = args["context_length"]
    return fields


def _weight_sources(args: ServerArguments) -> dict[str, _WeightSource]:
    """Return all weights that write to the cache, by their role in the identity."""
    model = _WeightSource(
        name=args["model_path"],
        revision=args["revision"],
        load_format=args["load_format"],
        replaced=any(args.get(argument) for argument in EXTERNAL_WEIGHT_ARGUMENTS),
    )
    sources = {"model": model}
    if args["speculative_draft_model_path"]:  # A draft model's layers are in the cache too.
        sources["drafter"] = _WeightSource(
            name=args["speculative_draft_model_path"],
            revision=args["speculative_draft_model_revision"],
            load_format=args["speculative_draft_load_format"] or model.load_format,
        )
    # SGLang's page keys cover only the name and path of a LoRA that is given at start-up. One that
    # is loaded later gets a random ID, and so needs nothing here.
    for lora in args["lora_paths"] or ():
        role = f"adapter {lora['lora_name']}"
        sources[role] = _WeightSource(lora["lora_path"], revision=None, load_format="auto")
    return sources


def _describe_weights(
    source: _WeightSource, download_dir: str | None, namespace: str
) -> dict[str, str]:
    """Describe weights by their files if possible, and else, within a namespace, by their name."""
    try:
        if source.replaced or source.load_format in EXTERNAL_LOAD_FORMATS:
            raise ValueError("they are not loaded from its files")
        return _describe_folder(local_folder(source.name, source.revision, download_dir))
    except (OSError, ValueError) as error:
        if not namespace:
            raise ValueError(
                f"kvconn cannot fingerprint the weights of {source.name!r} ({error}), so it "
                "could load another version's KV. Set the option store_namespace to a name "
                "for exactly these weights."
            ) from None
        return {"name": f"{source.name}@{source.revision}", "load_format": source.load_format}


def _model_without_server(name: str) -> dict[str, str]:
    """Describe the model of a backend that was made outside a server, and so has only a name."""
    try:
        if not name:
            raise ValueError("the model has no name")
        return _describe_folder(local_folder(name, None, None))
    except (OSError, ValueError) as error:
        log.warning(
            "kvconn: cannot fingerprint the weights (%s), so stored KV is matched by the name %r "
            "and store_namespace. Make sure that they mean the same weights on every engine.",
            error,
            name,
        )
        return {"name": name}


def _describe_folder(folder: Path) -> dict[str, str]:
    configs = {}
    for file_name in CONFIG_FILES:
        file = folder / file_name
        if file.is_file():
            configs[file.stem] = _canonical_json(file.read_bytes())
    return {"weights": fingerprint(folder), **configs}


def _canonical_json(text: str | bytes) -> str:
    """Return a config as one string, with its keys sorted and its incidental fields left out.

    Given as a mapping, it would lose its nulls in `model_identity`, and a null may turn off a
    default.
    """
    fields = {key: value for key, value in json.loads(text).items() if key not in INCIDENTAL}
    return json.dumps(fields, sort_keys=True)

"""What an SGLang engine's KV depends on. SGLang gives a back end only the served name."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from sglang.srt.runtime_context import get_context
from sglang.version import __version__

from kvconn.cache.identity import INCIDENTAL, fingerprint, model_identity
from kvconn.engines.hf_hub import local_folder

log = logging.getLogger(__name__)

# The server's arguments that change KV, or its form. Stored keys depend on this list.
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
# SGLang also picks encodings by variable. It has hundreds, and one too many costs only misses.
VARIABLES = re.compile(
    r"SGLANG_\w*(LAYOUT|KV_FORMAT|KVCACHE|DTYPE|INDEX|SHUFFLE|FP8|FP4|QUANT|ROPE|AITER)\w*"
)
FILES = {
    "scales": "quantization_param_path",
    "config": "decrypted_config_file",
    "drafter config": "decrypted_draft_config_file",
}
# With these load formats, the files in the model's folder are not the weights that run.
ELSEWHERE = "dummy", "remote", "remote_instance", "flash_rl", "private"
OTHER_WEIGHTS = (
    "checkpoint_engine_wait_weights_before_ready",
    "modelopt_checkpoint_restore_path",
    "kt_weight_path",
)
CONFIGS = "config.json", "params.json", "adapter_config.json", "hf_quant_config.json"
NAME = re.compile(r"(.*?)-?(?:dtype_(\w+))?", re.DOTALL)  # as SGLang's controller makes it


def engine_identity(model_name: str | None, namespace: str) -> dict[str, str]:
    match = NAME.fullmatch(model_name or "")
    name, cache_dtype = match.groups() if match else ("", None)
    # A release may change what a page holds, or how it is named.
    known = {"sglang": ".".join(__version__.split(".")[:2]), "cache_dtype": cache_dtype}
    known |= {key: value for key, value in os.environ.items() if VARIABLES.fullmatch(key)}
    known["hip"] = "yes" if torch.version.hip else None  # its fp8 has other bits
    if not get_context().is_config_namespace_published("model"):
        return model_identity({}, "", model=_without_server(name), **known)
    args = get_context().resolved_server_args_dict()
    if args["enable_hierarchical_cache"] and not args["hicache_storage_backend"] and not namespace:
        raise ValueError(
            "kvconn is being attached to a running server, whose weights may no longer be those "
            "in its model's files. Start the server with kvconn, or set the option "
            "store_namespace to a name for exactly these weights."
        )
    fields = {key: args.get(key) or None for key in SETTINGS} | _checkpoints(args, namespace)
    fields["overrides"] = _canonical(args["json_model_override_args"] or "{}")
    fields["device"] = None if args["device"] == "cuda" else args["device"]
    for role, key in FILES.items():
        if args[key]:
            fields[f"{role} file"] = hashlib.sha256(Path(args[key]).read_bytes()).hexdigest()
    if "longrope" in str(fields):  # it picks its factors by the engine's length limit
        fields["context_length"] = args["context_length"]
    return model_identity({}, "", **fields, **known)


def _checkpoints(args: Mapping[str, Any], namespace: str) -> dict[str, Any]:
    load_format = args["load_format"]
    wanted = {"model": (args["model_path"], args["revision"], load_format)}
    if drafter := args["speculative_draft_model_path"]:  # its layers are in the cache too
        draft_format = args["speculative_draft_load_format"] or load_format
        wanted["drafter"] = drafter, args["speculative_draft_model_revision"], draft_format
    # SGLang's own keys know these by name and path, and those loaded later by a random number.
    for adapter in args["lora_paths"] or ():
        wanted[f"adapter {adapter['lora_name']}"] = adapter["lora_path"], None, "auto"
    found = {}
    for role, (name, revision, how) in wanted.items():
        try:
            if how in ELSEWHERE or (role == "model" and any(map(args.get, OTHER_WEIGHTS))):
                raise ValueError("they are not loaded from its files")
            found[role] = _checkpoint(local_folder(name, revision, args["download_dir"]))
        except (OSError, ValueError) as error:
            if not namespace:
                raise ValueError(
                    f"kvconn cannot fingerprint the weights of {name!r} ({error}), so a store "
                    "could serve another version's KV. Set the option store_namespace to a name "
                    "for exactly these weights."
                ) from None
            found[role] = {"name": f"{name}@{revision}", "load_format": how}
    return found


def _without_server(name: str) -> dict[str, Any]:
    try:
        if not name:
            raise ValueError("the model has no name")
        return _checkpoint(local_folder(name, None, None))
    except (OSError, ValueError) as error:
        log.warning(
            "kvconn: cannot fingerprint the weights (%s), so stored KV is matched by the name %r "
            "and store_namespace. Make sure that they mean the same weights on every engine.",
            *(error, name),
        )
        return {"name": name}


def _checkpoint(folder: Path) -> dict[str, Any]:
    files = (folder / name for name in CONFIGS)
    configs = {file.stem: _canonical(file.read_bytes()) for file in files if file.is_file()}
    return {"weights": fingerprint(folder), **configs}


def _canonical(text: str | bytes) -> str:
    """Whole, since a null may switch a default off."""
    fields = {key: value for key, value in json.loads(text).items() if key not in INCIDENTAL}
    return json.dumps(fields, sort_keys=True)

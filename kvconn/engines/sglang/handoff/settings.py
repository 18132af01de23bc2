"""kvconn's options for a hand-off in SGLang, and the features of SGLang that it refuses.

SGLang has no argument that holds a transfer backend's options, so they come from the environment.
"""

import dataclasses
import json
import os
from typing import NamedTuple

from sglang.srt.disaggregation.base.conn import KVArgs, StateType
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context, get_parallel

from kvconn.config.options import STORE, Options, no_such_option

VARIABLE = "KVCONN_OPTIONS"
OPTIONS = (
    "backend",
    "host",
    "ports",
    "lease",
    "timeout",
    "map_gpu",
    "encrypt",
    "compress",
    "ring_size",
    "tcp_sockets",
    "nixl_staging",
    "nccl_staging",
    "nccl_peers",
    "secret_file",
    "store_namespace",
)
# With these flags, KV lies elsewhere than in the registered pages, or moves while it is read, or
# SGLang calls parts of its own backends.
UNSUPPORTED_FLAGS = (
    "enable_unified_memory",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_dsa_cache_layer_split",
    "enable_pd_role_switch",
    "disaggregation_enable_kv_checksum",
)


class Settings(NamedTuple):
    """All that the variable holds."""

    options: Options
    namespace: str  # The option store_namespace, which here only names the weights.


def read_settings() -> Settings:
    """Read the variable, or raise ValueError with what to type instead."""
    try:
        given = json.loads(os.environ.get(VARIABLE, "").strip() or "{}")
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise ValueError(f"""set {VARIABLE} to a JSON object, such as '{{"host":"10.0.0.5"}}'""")
    known_names = {field.name for field in dataclasses.fields(Options)}
    for name in given:
        if name not in known_names:
            refusal = no_such_option(name, OPTIONS)
            raise ValueError(f"{refusal} The options in {VARIABLE} are {', '.join(OPTIONS)}.")
        if name not in OPTIONS:
            raise ValueError(f"kvconn option {name} has no effect in {VARIABLE}; remove it")
    if str(given.get("backend")).strip().lower() == STORE:
        raise ValueError("SGLang cannot hand off through a store; remove the option backend")
    namespace = given.pop("store_namespace", None)
    return Settings(Options.parse(given), "" if namespace is None else str(namespace).strip())


def refuse_unsupported(kv_args: KVArgs) -> None:
    """Raise ValueError if the server uses something that kvconn could not hand off exactly."""
    args = get_context().resolved_server_args_dict()
    parallel = get_parallel()
    in_use = {f"--{name.replace('_', '-')}": args[name] for name in UNSUPPORTED_FLAGS}
    in_use |= {
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "--disaggregation-decode-allocation-policy prefill_complete": (
            args["disaggregation_decode_allocation_policy"] == "prefill_complete"
        ),
        "SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
        # This moves the metadata to the GPU.
        "SGLANG_MOONCAKE_CUSTOM_MEM_POOL": envs.SGLANG_MOONCAKE_CUSTOM_MEM_POOL.get(),
        "a sparse-attention indexer that compresses keys": (
            StateType.DSA_TAIL in kv_args.state_types
        ),
    }
    unsupported = [feature for feature, used in in_use.items() if used]
    if unsupported:
        raise ValueError(
            f"kvconn cannot hand off with {', '.join(unsupported)}. Do without that, or choose "
            "another --disaggregation-transfer-backend"
        )

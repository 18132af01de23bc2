"""kvconn's options, out of the JSON that they share with SGLang's own."""

import difflib
from collections.abc import Mapping
from typing import Any

from kvconn.config.options import Options

OURS = "store", "store_size", "store_namespace", "timeout", "lease", "ring_size", "host"
SGLANGS = (
    "backend_name",
    "module_path",
    "class_name",
    "interface_v1",
    "allocator",
    "tp_lcm_size",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "hicache_storage_pass_prefix_keys",
)


def read_options(extra_config: Mapping[str, Any] | None) -> Options:
    settings = {key: value for key, value in (extra_config or {}).items() if key not in SGLANGS}
    for key in settings:
        if key in OURS:
            continue
        if key in Options.__dataclass_fields__:
            raise ValueError(f"kvconn option {key} has no effect in SGLang; remove it")
        (nearest,) = difflib.get_close_matches(str(key).lower(), OURS + SGLANGS, 1, 0)
        raise ValueError(
            f"kvconn has no option {key!r}; the nearest is {nearest!r}. "
            f"In SGLang the options are {', '.join(OURS)}."
        )
    options = Options.parse(settings)
    if options.store is None:
        raise ValueError(
            'kvconn needs the option store, such as "store":"file:///dev/shm/kv", in '
            "--hicache-storage-backend-extra-config"
        )
    return options

"""The warning that vLLM has put its offloading connector in kvconn's place.

With --kv-offloading-size, vLLM overwrites the connector that --kv-transfer-config names, and says
nothing. kvconn's connector is then never made, so only the plugin can tell the user.
"""

import functools
from collections.abc import Collection
from typing import Any

from kvconn.engines.vllm.compat.version import log

REPLACED = (
    "kvconn: this engine runs WITHOUT kvconn, because --kv-offloading-size makes vLLM replace it "
    "with %s. Remove that flag. To keep KV in host memory, give kvconn a store such as "
    "file:///dev/shm/kv."
)


def warn_when_replaced(names: Collection[str]) -> None:
    """Warn whenever vLLM replaces a connector that has one of these names."""
    from vllm.config import VllmConfig

    apply_offloading = getattr(VllmConfig, "_post_init_kv_transfer_config", None)
    if apply_offloading is None:
        return

    @functools.wraps(apply_offloading)
    def apply_and_warn(config: Any) -> None:
        had_kvconn = _uses(config.kv_transfer_config, names)
        apply_offloading(config)
        if had_kvconn and not _uses(config.kv_transfer_config, names):
            log.warning(REPLACED, config.kv_transfer_config.kv_connector)

    VllmConfig._post_init_kv_transfer_config = apply_and_warn


def _uses(transfer_config: Any, names: Collection[str]) -> bool:
    """Return whether the connector has one of the names, or is a MultiConnector around one."""
    return transfer_config is not None and any(map(transfer_config.has_connector, names))

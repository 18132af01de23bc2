"""The vLLM plugin. vLLM loads it in every process, so the connector is imported on demand."""

import logging
from importlib.metadata import entry_points
from typing import Any

from kvconn.config import retired
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.logs import hide_passwords

log = logging.getLogger(__name__)

NAME = "kvconn"
CLASS = "KVConnConnector"  # a MultiConnector finds its children's metrics by this name
PLUGINS = "vllm.general_plugins"


def register() -> bool:
    """Whether it worked. An error would stop every vLLM here, with or without kvconn."""
    hide_passwords()
    try:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        if CLASS in KVConnectorFactory._registry:  # each lookup of the connector comes here
            return True
        # A name can be registered only once, and another plugin may bring the old connector back.
        for name in NAME, CLASS, *([] if _other_plugins() else [retired.CONNECTOR]):
            if name not in KVConnectorFactory._registry:
                KVConnectorFactory.register_connector(name, __name__, name)
    except Exception:
        log.debug("kvconn: cannot register with this vLLM; run `kvconn doctor`", exc_info=True)
        return False
    return True


def _other_plugins() -> bool:
    packages = {plugin.module.partition(".")[0] for plugin in entry_points(group=PLUGINS)}
    return bool(packages - {"vllm", "kvconn"})


def __getattr__(name: str) -> Any:
    """With `kv_connector_module_path`, vLLM looks the connector's name up in this module."""
    if name == retired.CONNECTOR:
        raise ValueError(retired.CONNECTOR_ADVICE)
    if name not in (NAME, CLASS):
        raise AttributeError(name)
    register()  # plugins may be off
    connector = compat.load_connector()
    compat.warn_if_untested()
    return connector

"""The vLLM plugin. vLLM loads it in every process, so the connector is imported on demand."""

from typing import Any

from kvconn.engines.vllm.logs import hide_passwords

NAME = "kvconn"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    hide_passwords()
    if NAME not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(NAME, __name__, NAME)


def __getattr__(name: str) -> Any:
    """With `kv_connector_module_path`, vLLM looks the connector's name up in this module."""
    if name not in (NAME, "KVConnConnector"):
        raise AttributeError(name)
    from kvconn.engines.vllm.connector import KVConnConnector

    return KVConnConnector

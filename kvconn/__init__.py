"""Move an LLM's KV cache between engine processes. docs/api.md lists what is public.

Each name is imported on first use. Most of them need torch, which takes seconds and hundreds of
megabytes, and neither the proxy nor an engine that only has kvconn installed should pay for that.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvconn.cache.identity import fingerprint, model_identity
    from kvconn.cache.tensors import KVCache, Layer
    from kvconn.connector import Connector, Step
    from kvconn.copy.dense import get_kv, put_kv
    from kvconn.errors import TransferError
    from kvconn.handoff.consumer import Consumer
    from kvconn.handoff.producer import Producer
    from kvconn.loads import Grant, Load, Result
    from kvconn.store.prefixes import Prefixes
    from kvconn.store.save import Save

__all__ = [
    "Connector",
    "Consumer",
    "Grant",
    "KVCache",
    "Layer",
    "Load",
    "Prefixes",
    "Producer",
    "Result",
    "Save",
    "Step",
    "TransferError",
    "fingerprint",
    "get_kv",
    "model_identity",
    "put_kv",
]

_MODULES = {
    "Connector": "kvconn.connector",
    "Consumer": "kvconn.handoff.consumer",
    "Grant": "kvconn.loads",
    "KVCache": "kvconn.cache.tensors",
    "Layer": "kvconn.cache.tensors",
    "Load": "kvconn.loads",
    "Prefixes": "kvconn.store.prefixes",
    "Producer": "kvconn.handoff.producer",
    "Result": "kvconn.loads",
    "Save": "kvconn.store.save",
    "Step": "kvconn.connector",
    "TransferError": "kvconn.errors",
    "fingerprint": "kvconn.cache.identity",
    "get_kv": "kvconn.copy.dense",
    "model_identity": "kvconn.cache.identity",
    "put_kv": "kvconn.copy.dense",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'kvconn' has no attribute {name!r}")
    value = getattr(importlib.import_module(_MODULES[name]), name)
    globals()[name] = value  # Later uses then cost no call.
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

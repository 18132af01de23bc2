"""Move an LLM's KV cache between engine processes. Only the names in `__all__` are public."""

from kvconn.access import get_kv, put_kv
from kvconn.backends.store import Save
from kvconn.cache.identity import fingerprint, model_identity
from kvconn.cache.tensors import KVCache, Layer
from kvconn.connector import Connector, Step
from kvconn.consumer import Consumer
from kvconn.errors import TransferError
from kvconn.loading import Load, Result
from kvconn.prefixes import Prefixes
from kvconn.producer import Producer
from kvconn.protocol.claims import Grant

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

"""The adapter for SGLang: a transfer backend for hand-offs, and a storage tier for its cache.

For the storage tier, SGLang copies KV between its GPU and its host pools, and names each page of
those pools. This adapter moves the pages between the pools and the store. See docs/sglang.md.

    plugin.py       the entry point, which adds the transfer backend
    handoff/        that backend; see docs/sglang-handoff.md
    storage.py      the storage class that SGLang calls, and its options
    pools.py        where a host pool's pages lie, and what their format depends on
    identity.py     what the KV depends on: weights, settings and environment
    updates.py      noticing that the weights have changed
    standalone.py   host pools without a server, for the benchmark and the tests
    transfer_rig.py device pools and transfer classes without a server, for the same

Every SGLang process imports the plug-in, so `KVConnStorage` is imported only on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvconn.engines.sglang.storage import KVConnStorage

__all__ = ["KVConnStorage"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.storage"), name)

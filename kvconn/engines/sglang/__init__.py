"""The adapter for SGLang, which makes a kvconn store the storage tier of its hierarchical cache.

SGLang copies KV between its GPU and its host pools, and names each page of those pools. This
adapter moves the pages between the pools and the store. See docs/sglang.md.

    storage.py      the class that SGLang calls, and its options
    pools.py        where a host pool's pages lie, and what their format depends on
    identity.py     what the KV depends on: weights, settings and environment
    updates.py      noticing that the weights have changed
    standalone.py   host pools without a server, for the benchmark and the tests
"""

from kvconn.engines.sglang.storage import KVConnStorage

__all__ = ["KVConnStorage"]

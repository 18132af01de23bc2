"""kvconn's stores as the storage tier of SGLang's hierarchical cache. See docs/sglang.md."""

from kvconn.engines.sglang.storage import KVConnStorage

__all__ = ["KVConnStorage"]

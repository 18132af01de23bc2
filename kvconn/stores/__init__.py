"""Places that keep entries: a folder, Redis and Mooncake. They know nothing of caches."""

import importlib.util

from kvconn.options import Options
from kvconn.stores.base import Store
from kvconn.stores.file import FileStore


def check_store(options: Options) -> None:
    """Raise what can be known without a connection."""
    if options.store and options.store.scheme != "file":
        extra = "mooncake" if options.store.scheme == "mooncake" else "redis"
        if not importlib.util.find_spec(extra):
            raise ImportError(f"the store {options.store} needs kvconn's extra [{extra}]")


def open_store(options: Options, *, rank: bool = False) -> Store:
    """`rank` says that this process moves KV, and so may lend the store its memory."""
    check_store(options)
    if options.store is None:
        raise ValueError('set the option store, such as "file:///dev/shm/kv"')
    if options.store.scheme == "file":
        return FileStore(options.store.folder, options.store_size, options.timeout)
    if options.store.scheme == "mooncake":
        from kvconn.stores.mooncake import MooncakeStore

        return MooncakeStore(options.store, options, lends=rank)
    from kvconn.stores.redis import RedisStore

    return RedisStore(options.store, options.timeout)

"""Places that keep entries: a folder, Redis and Mooncake. They know nothing of caches."""

import importlib.util

from kvconn.config.options import Options
from kvconn.store.backends.base import StorageBackend
from kvconn.store.backends.file import FileStore


def check_store(options: Options) -> None:
    """Raise what can be known without a connection."""
    if options.store and options.store.scheme != "file":
        extra = "mooncake" if options.store.scheme == "mooncake" else "redis"
        if not importlib.util.find_spec(extra):
            raise ImportError(f"the store {options.store} needs kvconn's extra [{extra}]")


def open_store(options: Options, *, rank: bool = False) -> StorageBackend:
    """`rank` says that this process moves KV, and so may lend the store its memory."""
    check_store(options)
    if options.store is None:
        raise ValueError('set the option store, such as "file:///dev/shm/kv"')
    if options.store.scheme == "file":
        return FileStore(options.store.folder, options.store_size, options.timeout)
    if options.store.scheme == "mooncake":
        from kvconn.store.backends.mooncake import MooncakeStore

        return MooncakeStore(options.store, options, lends=rank)
    from kvconn.store.backends.redis import RedisStore

    return RedisStore(options.store, options.timeout)

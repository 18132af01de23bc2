"""The storage backends, which keep entries in a folder, in Redis or in Mooncake.

A backend keeps bytes under keys and knows nothing of KV caches; base.py has its contract. To add
one, give it a row in `_BACKENDS` here, and teach kvconn/config/urls.py to read its URL.
"""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.config.urls import Location
from kvconn.store.backends.base import StorageBackend


def _open_file(location: Location, options: Options, moves_kv: bool) -> StorageBackend:
    from kvconn.store.backends.file import FileStore

    return FileStore(location.folder, options.store_size, options.timeout)


def _open_redis(location: Location, options: Options, moves_kv: bool) -> StorageBackend:
    from kvconn.store.backends.redis import RedisStore

    return RedisStore(location, options.timeout)


def _open_mooncake(location: Location, options: Options, moves_kv: bool) -> StorageBackend:
    from kvconn.store.backends.mooncake import MooncakeStore

    return MooncakeStore(location, options, contributes_memory=moves_kv)


class _BackendRow(NamedTuple):
    """How to open one kind of store. Each `open` imports its backend, whose library is optional."""

    open: Callable[[Location, Options, bool], StorageBackend]
    library: str | None = None  # The module that the backend needs.
    extra: str | None = None  # The extra of kvconn that installs that module.
    in_the_clear: bool = False  # Whether it sends KV over a network unencrypted.


_BACKENDS = {
    "file": _BackendRow(_open_file),
    "redis": _BackendRow(_open_redis, library="redis", extra="redis", in_the_clear=True),
    "rediss": _BackendRow(_open_redis, library="redis", extra="redis"),
    "mooncake": _BackendRow(
        _open_mooncake, library="mooncake", extra="mooncake", in_the_clear=True
    ),
}


def check_store(options: Options) -> None:
    """Raise ImportError if the options name a store whose library is not installed.

    Raise ValueError if it cannot honour the option `encrypt`.
    """
    if options.store is None:
        return
    backend = _BACKENDS[options.store.scheme]
    # Even a server on loopback may pass kvconn on to other hosts, as one node of a cluster does.
    if options.encrypt and backend.in_the_clear:
        raise ValueError(
            f"kvconn option encrypt: the store {options.store} would get KV in the clear. "
            "Use rediss://, or a folder."
        )
    if backend.library and not importlib.util.find_spec(backend.library):
        raise ImportError(f"the store {options.store} needs kvconn's extra [{backend.extra}]")


def open_store(options: Options, *, moves_kv: bool = False) -> StorageBackend:
    """Make the backend for the option `store`, without waiting for any server.

    Only a process that `moves_kv`, by loading and saving it, contributes memory to Mooncake.
    """
    if options.store is None:
        raise ValueError('set the option store, such as "file:///dev/shm/kv"')
    check_store(options)
    return _BACKENDS[options.store.scheme].open(options.store, options, moves_kv)

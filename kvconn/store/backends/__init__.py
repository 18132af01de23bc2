"""The storage backends, which keep entries in a folder, in Redis, in Mooncake or in S3.

A backend keeps bytes under keys and knows nothing of KV caches; base.py has its contract. To add
one, give it a row in `_BACKENDS` here, and teach kvconn/config/urls.py to read its URL. With the
option `encrypt`, the wrapper in sealed/ goes around whichever backend it is.
"""

import importlib.metadata
import importlib.util
import logging
from collections.abc import Callable
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.config.secret import uses_default_secret
from kvconn.config.urls import Location
from kvconn.store.backends.base import StorageBackend

log = logging.getLogger(__name__)

# Earlier versions hold the GIL while they encrypt, which would stall the engine.
MIN_CRYPTOGRAPHY_VERSION = 50


def _open_file(location: Location, options: Options, moves_kv: bool) -> StorageBackend:
    from kvconn.store.backends.file import FileStore

    return FileStore(location.folder, options.store_size, options.timeout)


def _open_redis(location: Location, options: Options, moves_kv: bool) -> StorageBackend:
    from kvconn.store.backends.redis import RedisStore

    return RedisStore(location, options.timeout)


def _open_mooncake(location: Location, options: Options, moves_kv: bool) -> StorageBackend:
    from kvconn.store.backends.mooncake import MooncakeStore

    return MooncakeStore(location, options, contributes_memory=moves_kv)


def _open_s3(location: Location, options: Options, moves_kv: bool) -> StorageBackend:
    from kvconn.store.backends.s3 import S3Store

    return S3Store(location, options.timeout)


class _BackendRow(NamedTuple):
    """How to open one kind of store. Each `open` imports its backend, whose library is optional."""

    open: Callable[[Location, Options, bool], StorageBackend]
    library: str | None = None  # The module that the backend needs.
    extra: str | None = None  # The extra of kvconn that installs that module.


_BACKENDS = {
    "file": _BackendRow(_open_file),
    "redis": _BackendRow(_open_redis, library="redis", extra="redis"),
    "rediss": _BackendRow(_open_redis, library="redis", extra="redis"),
    "mooncake": _BackendRow(_open_mooncake, library="mooncake", extra="mooncake"),
    "s3": _BackendRow(_open_s3, library="botocore", extra="s3"),
}


def check_store(options: Options) -> None:
    """Raise ImportError if the options name a store that needs a library which is not installed.

    Raise ValueError if they ask both to seal it and to pin it.
    """
    if options.store is None:
        return
    for location in (options.store, *options.far_stores):
        backend = _BACKENDS[location.scheme]
        if backend.library and not importlib.util.find_spec(backend.library):
            raise ImportError(f"the store {location} needs kvconn's extra [{backend.extra}]")
    if options.encrypt:
        _check_sealing(options)


def open_store(options: Options, *, moves_kv: bool = False) -> StorageBackend:
    """Make the backend for the option `store`, without waiting for any server.

    Only a process that `moves_kv`, by loading and saving it, contributes memory to Mooncake.
    """
    if options.store is None:
        raise ValueError('set the option store, such as "file:///dev/shm/kv"')
    check_store(options)
    open_backend = _BACKENDS[options.store.scheme].open
    if not options.encrypt:
        return open_backend(options.store, options, moves_kv)

    from kvconn.store.backends.sealed import SealedStore

    secret = options.secret  # If this raises, there is no backend yet to close.
    if options.store.scheme != "file" and uses_default_secret(options.secret_file):
        log.warning(
            "kvconn: entries in %s are sealed with this user's default secret, so other hosts "
            "will find none of them. Give every engine the same KVCONN_SECRET or secret_file.",
            options.store,
        )
    return SealedStore(open_backend(options.store, options, moves_kv), secret)


def _check_sealing(options: Options) -> None:
    if options.store_pin:
        raise ValueError(
            "kvconn option store_pin=true: with encrypt, every entry has to pass through the CPU, "
            "so the store cannot be pinned. Remove one of the two options."
        )
    try:
        major_version = int(importlib.metadata.version("cryptography").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        major_version = 0
    if major_version < MIN_CRYPTOGRAPHY_VERSION:
        raise ImportError(
            f"a store with the option encrypt needs cryptography {MIN_CRYPTOGRAPHY_VERSION} or "
            "later, which kvconn's extra [encrypt] installs"
        )

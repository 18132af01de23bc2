"""The limit of a load from a store: reading the same entries, and doing nothing with them.

A store is read both by its client library alone and by kvconn's storage backend, which copies less
than some libraries do. Each way is tried with several numbers of threads, up to that of a load.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvconn.config.urls import Location
from kvconn.errors import StoreError
from kvconn.store.backends.base import StorageBackend, name_of
from kvconn.store.backends.file import FOLDER
from kvconn.store.staging import MAX_THREADS

if TYPE_CHECKING:
    from redis import Redis

THREAD_COUNTS = (2, MAX_THREADS // 2, MAX_THREADS)
TIMEOUT_SECONDS = 60
REDIS_MEMORY_PER_BYTE = 1.5  # Its allocator rounds each value up, and its clients take memory too.

# A reader takes a key and a buffer that it may use, and returns the number of bytes that it read.
Reader = Callable[[bytes, memoryview], int | None]


@contextmanager
def ways_to_read(
    location: Location, store: StorageBackend, keys: Sequence[bytes], kv_bytes: int
) -> Iterator[list[Callable[[], None]]]:
    """Yield functions that each read all the entries, which together hold `kv_bytes` of KV."""
    # Only a prompt's last chunk is short, so no entry has more than twice the mean size.
    buffer_bytes = 2 * kv_bytes // len(keys) + mmap.PAGESIZE
    buffers = [
        memoryview(mmap.mmap(-1, buffer_bytes, mmap.MAP_PRIVATE)) for _ in range(MAX_THREADS)
    ]
    with ExitStack() as stack:
        readers: list[Reader] = [partial(_read_by_backend, store)]
        if library_reader := _library_reader(location, stack):
            readers.append(library_reader)
        threads = stack.enter_context(ThreadPoolExecutor(MAX_THREADS))

        def read_all(reader: Reader, thread_count: int) -> None:
            unread = iter(keys)  # The threads share it.

            def read_some(buffer: memoryview) -> int:
                return sum(reader(key, buffer) or 0 for key in unread)

            if sum(threads.map(read_some, buffers[:thread_count])) < kv_bytes:
                raise StoreError("it has lost some of the benchmark's entries")

        yield [partial(read_all, reader, count) for reader in readers for count in THREAD_COUNTS]


def check_room_in_redis(location: Location, nbytes: int) -> None:
    """Raise StoreError unless a server says that it has room, since a full one evicts."""
    from redis import RedisError, ResponseError

    try:
        with _connect_to_redis(location) as client:
            memory = client.info("memory")
    except ResponseError:
        raise StoreError("it does not say whether it has room; allow the user +info") from None
    except RedisError:
        return  # The storage backend will meet the same fault, and can name its fix.
    room = memory["maxmemory"] - memory["used_memory"]
    if memory["maxmemory"] and room < nbytes * REDIS_MEMORY_PER_BYTE:
        raise StoreError(
            f"it would have to evict entries to take {nbytes >> 20} MiB more; "
            "lower --tokens, or raise its maxmemory"
        )


def _library_reader(location: Location, stack: ExitStack) -> Reader | None:
    if location.folder:
        return partial(_read_file, Path(location.folder, FOLDER))
    if location.bucket:
        from kvconn.store.backends.s3.client import make_boto_client

        s3 = stack.enter_context(closing(make_boto_client(location, TIMEOUT_SECONDS)))

        def read_object(key: bytes, buffer: memoryview) -> int:
            name = f"{location.prefix}/{name_of(key)}"
            return len(s3.get_object(Bucket=location.bucket, Key=name)["Body"].read())

        return read_object
    client = stack.enter_context(_connect_to_redis(location))
    if client.info("cluster").get("cluster_enabled"):
        return None  # The backend knows which node has each key, and this client does not.
    return lambda key, buffer: len(client.get(name_of(key)) or b"")


def _connect_to_redis(location: Location) -> "Redis":
    from redis import Redis

    tls_files: dict[str, Any] = location.settings
    return Redis(
        location.host,
        location.port,
        location.database,
        username=location.user,
        password=location.password,
        protocol=2,
        socket_timeout=TIMEOUT_SECONDS,
        ssl=location.scheme == "rediss",
        **tls_files,
    )


def _read_by_backend(store: StorageBackend, key: bytes, buffer: memoryview) -> int | None:
    (size,) = store.get([key], [buffer])
    return size


def _read_file(folder: Path, key: bytes, buffer: memoryview) -> int | None:
    with open(folder / name_of(key), "rb", buffering=0) as file:
        return file.readinto(buffer)

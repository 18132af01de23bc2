"""A load from a store that the user names, against plain reads of the same entries.

Engines may be using the store. The benchmark adds one prompt under keys of its own, and deletes it
afterwards. Where a store has folders, it works in a new one.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvconn import Connector, Prefixes, TransferError
from kvconn.cli.bench import plain_reads
from kvconn.cli.bench.sample import DEST_SEED, MODEL, Sample, Timing, time_in_turn
from kvconn.cli.bench.store import MIN_STORE_BYTES, StoreFigure, StoreTimer
from kvconn.config.options import STORE, Options
from kvconn.config.urls import Location
from kvconn.store.backends import check_store, open_store
from kvconn.store.backends.base import KEY_BYTES, StorageBackend, name_of
from kvconn.store.backends.file import FOLDER

TMPFS_NAME = "tmpfs"
DISK_NAME = "disk"
FINALISTS = 2  # So many ways of reading plainly are timed in full, after a trial of each.

Action = Callable[[], object]


def read_stores(urls: Sequence[str]) -> list[Options]:
    """Return the options for each store, or refuse one before minutes are spent on measuring."""
    stores: list[Options] = []
    for url in urls:
        settings = {"store": url, "backend": STORE, "timeout": "1min", "lease": "10min"}
        stores += Options.parse({**settings, "store_pin": False, "compress": False}).tiers
    for options in stores:
        check_store(options)
        if options.store and options.store.scheme == "mooncake":
            raise ValueError(
                "--store cannot time Mooncake, since the entries that engines put in the "
                "benchmark's memory would be lost; give a folder, Redis or S3"
            )
    return stores


def measure_given_store(
    source: Sample, repeat: int, options: Options
) -> tuple[str, list[StoreFigure]]:
    """Time loads of `source`'s request. Return the name of the store's kind, and the figures."""
    assert options.store
    try:
        with _place_apart(options, options.store, source.nbytes) as own_options:
            return _measure(source, repeat, own_options)
    except (OSError, TransferError) as error:
        raise ValueError(f"cannot use {options.store}: {error}") from None


@contextmanager
def _place_apart(options: Options, location: Location, nbytes: int) -> Iterator[Options]:
    """Yield options under which `nbytes` more evict none of the user's entries."""
    if location.folder:
        folder = Path(location.folder)
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix="kvconn-bench-", dir=nearest) as own_folder:
            size = max(2 * nbytes, MIN_STORE_BYTES)
            yield replace(options, store=replace(location, folder=own_folder), store_size=size)
    elif location.bucket:
        prefix = f"{location.prefix}/bench-{os.urandom(8).hex()}".lstrip("/")
        yield replace(options, store=replace(location, prefix=prefix))
    else:
        plain_reads.check_room_in_redis(location, nbytes)
        yield options


def _measure(source: Sample, repeat: int, options: Options) -> tuple[str, list[StoreFigure]]:
    location = options.store
    assert location
    shape = source.shape
    dest = Sample(shape, source.tokens * shape.shrink, source.memory.device.type, DEST_SEED)
    with ExitStack() as stack:
        store = stack.enter_context(closing(open_store(options)))
        store.find([bytes(KEY_BYTES)], [0])  # A store that cannot be used says why at once.
        keys: list[bytes] = []
        stack.callback(store.delete, keys)  # This runs once the writer has closed.
        writer = stack.enter_context(Connector(source.cache, parsed=options))
        reader = stack.enter_context(Connector(dest.cache, parsed=options))
        prefixes = stack.enter_context(Prefixes(MODEL, [writer.endpoint], parsed=options))
        timer = StoreTimer(source, dest, writer, reader, prefixes)
        timer.save(note_keys=keys.extend)
        load = timer.prepare_load()
        ways = stack.enter_context(plain_reads.ways_to_read(location, store, keys, source.nbytes))

        def measure(name: str, before_each: Action) -> StoreFigure:
            time_each = partial(time_in_turn, dest, before_each=before_each)
            trials = dict(zip(ways, time_each(1, *ways), strict=True))
            finalists = sorted(ways, key=trials.__getitem__)[:FINALISTS]
            seconds, *limits = time_each(repeat, load, *finalists)
            dest.poison()
            load()
            return StoreFigure(name, Timing(seconds, dest.equals(source)), min(limits))

        kind = _kind_of(location, store)
        figures = [measure("load", lambda: None)]
        if kind == DISK_NAME:
            figures.append(measure("cold load", partial(_drop_from_page_cache, location, keys)))
        return kind, figures


def _kind_of(location: Location, store: StorageBackend) -> str:
    if not location.folder:
        return location.scheme
    return TMPFS_NAME if store.direct else DISK_NAME


def _drop_from_page_cache(location: Location, keys: Sequence[bytes]) -> None:
    for key in keys:
        with Path(location.folder, FOLDER, name_of(key)).open("rb") as file:
            os.fsync(file.fileno())  # The kernel keeps a page that it has yet to write.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

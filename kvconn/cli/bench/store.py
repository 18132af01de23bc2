"""Saves, loads and lookups in a file store on tmpfs, through the public API, in one process."""

import os
import statistics
import tempfile
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import torch

from kvconn import Connector, Load, Prefixes, Result, Step, TransferError
from kvconn.cli.bench.sample import DEST_SEED, MODEL, Sample, Timing, time_in_turn
from kvconn.cli.harness import LOAD_SECONDS, REQUEST_ID, run_load
from kvconn.config.options import STORE, Options
from kvconn.store.backends import open_store
from kvconn.store.backends.base import KEY_BYTES
from kvconn.store.keys import head_shards

TMPFS = "/dev/shm"
LOOKUP_ENTRIES = (10_000, 100_000)
PROMPTS_IN_STORE = 3  # The store holds so few that most saves also evict.
MIN_STORE_BYTES = 128 << 20


class StoreFigure(NamedTuple):
    measure: str
    timing: Timing
    limit_seconds: float | None = None  # Of a copy to or from host memory. A lookup has none.


def measure_store(
    source: Sample, repeat: int, options: Mapping[str, object], lookup_entries: Sequence[int] = ()
) -> list[StoreFigure]:
    """Time a save and a load of `source`'s request, in a store that is deleted afterwards.

    `options` go to the two Connectors. A lookup is then timed in a store of each size in
    `lookup_entries`.
    """
    shape = source.shape
    dest = Sample(shape, source.tokens * shape.shrink, source.memory.device.type, DEST_SEED)
    store_size = max(PROMPTS_IN_STORE * source.nbytes, MIN_STORE_BYTES)
    with tempfile.TemporaryDirectory(prefix="kvconn-bench-", dir=TMPFS) as folder:
        common = {"store": f"file://{folder}", "backend": STORE, "timeout": "1min"}
        lookup_options = Options.parse(common)
        rank_options = Options.parse({**common, "store_size": store_size, **options})
        with (
            Connector(source.cache, parsed=rank_options) as writer,
            Connector(dest.cache, parsed=rank_options) as reader,
            Prefixes(MODEL, [writer.endpoint], parsed=lookup_options) as prefixes,
        ):
            timer = StoreTimer(source, dest, writer, reader, prefixes)
            figures = timer.time_save_and_load(repeat)
            for entries in lookup_entries:
                _pad_store(lookup_options, entries)
                figures.append(StoreFigure(f"find {entries // 1000}k", timer.time_lookup(repeat)))
            return figures


class StoreTimer:
    """Saves a request from `source` and loads it into `dest`, on the calling thread."""

    def __init__(
        self, source: Sample, dest: Sample, writer: Connector, reader: Connector, prefixes: Prefixes
    ) -> None:
        self._source = source
        self._dest = dest
        self._writer = writer
        self._reader = reader
        self._prefixes = prefixes
        self._prompt = array("i", range(source.tokens))
        self._context = b""  # It is new for each save, so that the store never has the prompt yet.

    def time_save_and_load(self, repeat: int) -> list[StoreFigure]:
        dest = self._dest
        plain = dest.contiguous()
        host = torch.ones_like(plain, device="cpu", pin_memory=plain.is_cuda)
        save, to_host = time_in_turn(dest, repeat, self.save, lambda: host.copy_(plain))
        from_host, load = time_in_turn(dest, repeat, lambda: plain.copy_(host), self._load)

        dest.poison()
        self._load()
        exact = dest.equals(self._source)
        return [
            StoreFigure("save", Timing(save, exact), to_host),
            StoreFigure("load", Timing(load, exact), from_host),
        ]

    def time_lookup(self, repeat: int) -> Timing:
        """Time a lookup of the last prompt saved. It is exact if it finds all of the prompt."""
        seconds = []
        exact = True
        for _ in range(10 * repeat):
            began = time.perf_counter()
            self._look_up()
            found = self._prefixes.grant(REQUEST_ID).tokens
            seconds.append(time.perf_counter() - began)
            exact &= found == self._dest.tokens
        return Timing(statistics.median(seconds), exact)

    def save(self, note_keys: Callable[[list[bytes]], None] | None = None) -> None:
        """Save the request as a new prompt. `note_keys` gets its keys before any is written."""
        self._context = os.urandom(16)
        self._look_up()
        save = self._prefixes.save(REQUEST_ID, self._source.blocks, len(self._prompt))
        if save and note_keys:
            shards = head_shards(self._source.cache.spec)
            chunks = range(len(save.prefix.hashes))
            note_keys(
                [save.prefix.key(chunk, shard.digest) for chunk in chunks for shard in shards]
            )
        self._writer.bind(Step(saves=[save] if save else []))
        self._writer.start_saves()
        self._writer.clear()
        (result,) = self._writer.poll_saves(timeout=LOAD_SECONDS)
        self._report(result)
        self._prefixes.ended()

    def prepare_load(self) -> Callable[[], None]:
        """Look up the last prompt saved, and return a function that loads it."""
        self._look_up()
        load = Load(REQUEST_ID, self._prefixes.grant(REQUEST_ID), self._dest.blocks)
        return lambda: self._report(run_load(self._reader, load))

    def _look_up(self) -> None:
        self._prefixes.look_up(REQUEST_ID, self._prompt, context=self._context)

    def _load(self) -> None:
        load = self.prepare_load()
        load()

    def _report(self, result: Result) -> None:
        self._prefixes.report(result)
        if result.nbytes == self._source.nbytes:
            return
        if result.failure:
            raise result.failure.as_error()
        raise TransferError("the store moved only part of the prompt")


def _pad_store(options: Options, entries: int) -> None:
    """Bring the store up to this many entries. They can be empty, since a lookup reads none."""
    with closing(open_store(options)) as store:
        missing = entries - sum(1 for _ in store.entries())
        keys = [os.urandom(KEY_BYTES) for _ in range(missing)]
        store.put(keys, [memoryview(b"")] * missing, [time.time_ns()] * missing)

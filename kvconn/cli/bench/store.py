"""Saves, loads and lookups in a file store, through the public API, in one process."""

import os
import statistics
import tempfile
import time
from array import array
from contextlib import ExitStack, closing
from typing import Any

import torch

import kvconn
from kvconn.cli.bench.sample import Sample, time_in_turn
from kvconn.cli.bench.shapes import Shape
from kvconn.config.options import Options
from kvconn.store.backends import open_store

MODEL = {"weights": "random"}
TMPFS = "/dev/shm"
FEW_ENTRIES, MANY_ENTRIES = 10_000, 100_000
MIN_STORE_BYTES = 128 << 20

Measure = tuple[str, float, float, bool]  # its name, its seconds, its limit's, and exactness


class StoreSide(ExitStack):
    def __init__(self, shape: Shape, tokens: int, device: str, pinned: bool) -> None:
        super().__init__()
        self.source, self._dest = (Sample(shape, tokens, device, seed) for seed in (1, 2))
        self._prompt = array("i", range(self.source.tokens))
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="kvconn-bench-", dir=TMPFS))
        # Room for a few prompts, so that most saves also evict.
        size = max(3 * self.source.nbytes, MIN_STORE_BYTES)
        self._small: dict[str, Any] = {"store_size": size, "store_pin": pinned}
        self._counts = () if pinned else (FEW_ENTRIES, MANY_ENTRIES)
        self._options: dict[str, Any] = {
            "store": f"file://{folder}",
            "backend": "store",
            "timeout": "1min",
        }

    def measure(self, repeat: int) -> list[Measure]:
        """The store is gone afterwards."""
        with self:
            self._writer, self._reader = (
                self.enter_context(
                    kvconn.Connector(sample.cache, **{**self._options, **self._small})
                )
                for sample in (self.source, self._dest)
            )
            ranks = [self._writer.endpoint]
            self._prefixes = self.enter_context(kvconn.Prefixes(MODEL, ranks, **self._options))
            return self._measure(repeat)

    def _measure(self, repeat: int) -> list[Measure]:
        dest, gpu = self._dest, self._dest.memory.is_cuda
        plain = dest.memory.view(-1)[: dest.nbytes // 2]
        host = torch.ones_like(plain, device="cpu", pin_memory=gpu)
        save, to_host = time_in_turn(dest, repeat, self._save, lambda: host.copy_(plain))
        from_host, load = time_in_turn(dest, repeat, lambda: plain.copy_(host), self._load)
        dest.poison()
        self._load()
        exact = dest.equals(self.source)
        measures = [("save", save, to_host, exact), ("load", load, from_host, exact)]
        for count in self._counts:
            self._fill(count)
            seconds, tokens = zip(*(self._look_up() for _ in range(10 * repeat)), strict=True)
            found = set(tokens) == {dest.tokens}
            measures.append((f"find {count // 1000}k", statistics.median(seconds), 0, found))
        return measures

    def _save(self) -> None:
        self._context = os.urandom(16)
        self._prefixes.look_up("request", self._prompt, context=self._context)
        save = self._prefixes.save("request", self.source.blocks, len(self._prompt))
        self._writer.bind(kvconn.Step(saves=[save] if save else []))
        self._writer.start_saves()
        self._writer.clear()
        self._check(self._writer.poll_saves(timeout=600))
        self._prefixes.ended()

    def _load(self) -> None:
        self._prefixes.look_up("request", self._prompt, context=self._context)
        load = kvconn.Load("request", self._prefixes.grant("request"), self._dest.blocks)
        self._reader.bind(kvconn.Step([load]))
        self._reader.clear()
        self._check(self._reader.poll(timeout=600))

    def _check(self, results: list[kvconn.Result]) -> None:
        (result,) = results
        self._prefixes.report(result)
        if result.nbytes != self.source.nbytes:
            raise kvconn.TransferError(result.error or "the store moved only part of the prompt")

    def _look_up(self) -> tuple[float, int]:
        began = time.perf_counter()
        self._prefixes.look_up("request", self._prompt, context=self._context)
        tokens = self._prefixes.grant("request").tokens
        return time.perf_counter() - began, tokens

    def _fill(self, count: int) -> None:
        """With empty entries, since a lookup reads none."""
        with closing(open_store(Options.parse(self._options))) as store:
            keys = [os.urandom(32) for _ in range(count - sum(1 for _ in store.entries()))]
            store.put(keys, [memoryview(b"")] * len(keys), [time.time_ns()] * len(keys))

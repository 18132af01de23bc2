"""`kvconn bench --sglang`: kvconn against SGLang's own storage backends.

No server runs. Every backend moves pages between the same SGLang host pool and the same folder.
"""

import logging
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch

from kvconn.cli.bench.report import Output, to_gbps, yes_or_no
from kvconn.cli.bench.sample import VALUE_BYTES
from kvconn.cli.bench.store import TMPFS
from kvconn.engines.sglang import standalone
from kvconn.store.host_pages.entries import thread_count

BATCH_PAGES = 128  # SGLang's cache controller passes this many pages in one call.
PROMPT_BYTES = 256 << 20


class PoolShape(NamedTuple):
    layers: int
    heads: int
    widths: Sequence[int]  # Those of K and V, or that of an MLA latent.
    page_size: int
    layout: str = "page_first"

    @property
    def page_bytes(self) -> int:
        return self.layers * self.heads * sum(self.widths) * self.page_size * VALUE_BYTES


_OLMO = PoolShape(layers=32, heads=32, widths=(128, 128), page_size=64)
_DEEPSEEK = PoolShape(layers=61, heads=1, widths=(576,), page_size=64)
CASES = {
    "olmo-2-7b": _OLMO,
    "olmo-2-7b, layer_first": _OLMO._replace(layout="layer_first"),
    "olmo-2-7b, page 1": _OLMO._replace(page_size=1),
    "deepseek-v3": _DEEPSEEK,
    "deepseek-v3, layer_first": _DEEPSEEK._replace(layout="layer_first"),
}


class SglangRow(NamedTuple):
    shape: str
    backend: str
    bytes: int
    write_gbps: float
    read_gbps: float
    exact: bool


class BackendCaller:
    """Calls a storage backend as SGLang's controller does, through the zero-copy interface.

    Subclasses use the older interface. `slots` are the pool's indices of the pages' tokens,
    page after page.
    """

    def __init__(self, backend: Any, pool: Any) -> None:
        self.backend = backend
        self.pool = pool

    def write(self, keys: list[str], slots: torch.Tensor) -> bool:
        return all(self.backend.batch_set_v1(keys, slots))

    def read(self, keys: list[str], slots: torch.Tensor) -> bool:
        if self.backend.batch_exists(keys) < len(keys):
            return False
        return self._get(keys, slots)

    def _get(self, keys: list[str], slots: torch.Tensor) -> bool:
        return all(self.backend.batch_get_v1(keys, slots))


class CopyingCaller(BackendCaller):
    """Calls a backend that takes flat copies of pages, as SGLang's controller does."""

    def write(self, keys: list[str], slots: torch.Tensor) -> bool:
        return bool(self.backend.batch_set(keys, list(self._flat_pages(slots))))

    def _get(self, keys: list[str], slots: torch.Tensor) -> bool:
        pages = self._fetch(keys)
        for start, page in zip(_page_starts(self.pool, slots), pages, strict=True):
            if page is None:
                return False
            self.pool.set_from_flat_data_page(start, page)
        return True

    def _flat_pages(self, slots: torch.Tensor) -> Iterator[torch.Tensor]:
        return map(self.pool.get_data_page, _page_starts(self.pool, slots))

    def _fetch(self, keys: list[str]) -> Iterable[torch.Tensor | None]:
        buffers = [self.pool.get_dummy_flat_data_page() for _ in keys]
        return self.backend.batch_get(keys, buffers)


class OnePageCaller(CopyingCaller):
    """Gives such a backend its best case: one page at a time, which stays in the CPU's cache."""

    def write(self, keys: list[str], slots: torch.Tensor) -> bool:
        return bool(self.backend.batch_set(keys, self._flat_pages(slots)))

    def _fetch(self, keys: list[str]) -> Iterable[torch.Tensor | None]:
        buffer = self.pool.get_dummy_flat_data_page()
        return (self.backend.get(key, buffer) for key in keys)


def run(repeat: int, output: Output) -> int:
    """Measure and print. Return 1 if any backend moved a wrong byte."""
    # The adapter would warn that it finds no weights to identify the model by.
    logging.getLogger("kvconn.engines.sglang").setLevel(logging.ERROR)
    # SGLang's file backend prefers this folder to the one that it is given, and would empty it.
    os.environ.pop("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", None)
    parent = os.environ.get("TMPDIR") or TMPFS
    rows: list[SglangRow] = []
    for number, (name, shape) in enumerate(CASES.items(), 1):
        output.progress(f"[{number}/{len(CASES)}] {name}")
        with tempfile.TemporaryDirectory(prefix="kvconn-bench-", dir=parent) as folder:
            rows += _measure(name, shape, folder, repeat)
    output.results(rows, _table(rows, parent))
    return 0 if all(row.exact for row in rows) else 1


def _measure(name: str, shape: PoolShape, folder: str, repeat: int) -> Iterator[SglangRow]:
    """Write a prompt from scattered pages of a pool, and read it back into the other pages."""
    pages = PROMPT_BYTES // shape.page_bytes
    pool = _random_pool(shape, 2 * pages)
    shuffled = torch.tensor(random.Random(0).sample(range(2 * pages), 2 * pages))
    slots = shuffled[:, None] * shape.page_size + torch.arange(shape.page_size)
    source, dest = slots.view(2, -1)

    write_seconds = defaultdict(list)
    read_seconds = defaultdict(list)
    inexact = set()
    with ExitStack() as stack:
        callers = _open_backends(pool, folder, stack)
        # The backends take turns, so that a drift in the machine's speed affects them all alike.
        for turn in range(1 + repeat):  # The first turn warms up.
            for label in random.Random(turn).sample(list(callers), len(callers)):
                caller = callers[label]
                keys = [os.urandom(32).hex() for _ in range(pages)]
                for page in _page_views(pool, dest):
                    page.fill(-1)
                write_seconds[label].append(_time_batches(caller.write, keys, source))
                read_seconds[label].append(_time_batches(caller.read, keys, dest))
                equal = map(np.array_equal, _page_views(pool, source), _page_views(pool, dest))
                if not all(equal):
                    inexact.add(label)
                caller.backend.clear()

    nbytes = pages * shape.page_bytes
    for label in callers:
        yield SglangRow(
            shape=name,
            backend=label,
            bytes=nbytes,
            write_gbps=to_gbps(nbytes, statistics.median(write_seconds[label][1:])),
            read_gbps=to_gbps(nbytes, statistics.median(read_seconds[label][1:])),
            exact=label not in inexact,
        )


def _random_pool(shape: PoolShape, pages: int) -> Any:
    pool = standalone.host_pool(
        layers=shape.layers,
        heads=shape.heads,
        widths=shape.widths,
        page_size=shape.page_size,
        pages=pages,
        layout=shape.layout,
    )
    pool.kv_buffer.view(-1).view(torch.int64).random_(-(1 << 63), None)
    return pool


def _open_backends(pool: Any, folder: str, stack: ExitStack) -> dict[str, BackendCaller]:
    def create(kind: str, extra_config: dict[str, Any]) -> Any:
        return stack.enter_context(closing(standalone.create_backend(kind, pool, extra_config)))

    options = {"store": f"file://{folder}", "store_size": 2 * PROMPT_BYTES, "timeout": "1min"}
    ours = create("dynamic", standalone.SELECTION | options)
    file = create("file", {"file_storage_path": folder})
    fast_file = create("fast_file", {"file_storage_path": folder, "read_workers": thread_count()})
    return {
        "kvconn": BackendCaller(ours, pool),
        "file": CopyingCaller(file, pool),
        "file, best": OnePageCaller(file, pool),
        "fast_file": BackendCaller(fast_file, pool),
    }


def _page_starts(pool: Any, slots: torch.Tensor) -> list[int]:
    return slots[:: pool.page_size].tolist()


def _page_views(pool: Any, slots: torch.Tensor) -> Iterator[np.ndarray]:
    for start in _page_starts(pool, slots):
        yield pool.get_data_page(start, flat=False).view(torch.int64).numpy()


def _time_batches(
    move: Callable[[list[str], torch.Tensor], bool], keys: list[str], slots: torch.Tensor
) -> float:
    page_size = len(slots) // len(keys)
    batches = slots.split(BATCH_PAGES * page_size)
    began = time.perf_counter()
    for number, batch in enumerate(batches):
        first = number * BATCH_PAGES
        if not move(keys[first : first + BATCH_PAGES], batch):
            raise ValueError("a storage backend missed a page; is the folder's file system full?")
    return time.perf_counter() - began


def _table(rows: Sequence[SglangRow], parent_folder: str) -> str:
    line = "{:<27}{:<12}{:>5}{:>12}{:>11}{:>7}".format
    lines = [f"{os.cpu_count()} CPU cores, SGLang {standalone.VERSION}, in {parent_folder}", ""]
    lines.append(line("shape", "back end", "MiB", "write GB/s", "read GB/s", "exact"))
    for row in rows:
        write = f"{row.write_gbps:.2f}"
        read = f"{row.read_gbps:.2f}"
        mib = row.bytes >> 20
        lines.append(line(row.shape, row.backend, mib, write, read, yes_or_no(row.exact)))
    return "\n".join(lines)

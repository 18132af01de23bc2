"""`kvconn bench --sglang`: kvconn and SGLang's own back ends, on one folder and one host pool."""

import json
import logging
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch

from kvconn.engines.sglang import standalone
from kvconn.store.host_pages.entries import thread_count

BATCH_PAGES = 128  # as SGLang's controller cuts them
PROMPT_BYTES = 256 << 20


class Case(NamedTuple):
    layers: int
    heads: int
    widths: Sequence[int]
    page_size: int
    layout: str = "page_first"


_OLMO, _DEEPSEEK = Case(32, 32, (128, 128), 64), Case(61, 1, (576,), 64)
CASES = {
    "olmo-2-7b": _OLMO,
    "olmo-2-7b, layer_first": _OLMO._replace(layout="layer_first"),
    "olmo-2-7b, page 1": _OLMO._replace(page_size=1),
    "deepseek-v3": _DEEPSEEK,
    "deepseek-v3, layer_first": _DEEPSEEK._replace(layout="layer_first"),
}


class Row(NamedTuple):
    shape: str
    backend: str
    bytes: int
    write_gbps: float
    read_gbps: float
    exact: bool


class Driver(NamedTuple):
    """A back end, called as the controller calls it. `best` spares it the controller's waste."""

    backend: Any
    pool: Any
    calls: str  # "v1", "plain" or "best"

    def write(self, keys: list[str], slots: torch.Tensor) -> bool:
        if self.calls == "v1":
            return all(self.backend.batch_set_v1(keys, slots))
        pages = map(self.pool.get_data_page, slots[:: self.pool.page_size].tolist())
        return bool(self.backend.batch_set(keys, pages if self.calls == "best" else list(pages)))

    def read(self, keys: list[str], slots: torch.Tensor) -> bool:
        if self.backend.batch_exists(keys) < len(keys):
            return False
        if self.calls == "v1":
            return all(self.backend.batch_get_v1(keys, slots))
        blank = self.pool.get_dummy_flat_data_page
        if self.calls == "best":  # one buffer, which stays in the CPU's cache
            buffer = blank()
            pages = (self.backend.get(key, buffer) for key in keys)
        else:
            pages = self.backend.batch_get(keys, [blank() for _ in keys])
        for start, page in zip(slots[:: self.pool.page_size].tolist(), pages, strict=True):
            if page is None:
                return False
            self.pool.set_from_flat_data_page(start, page)
        return True


def run(repeat: int, as_json: bool, progress: Callable[[str], None]) -> int:
    logging.getLogger("kvconn.engines.sglang").setLevel(logging.ERROR)  # there are no weights
    os.environ.pop("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", None)  # or that would be cleared
    parent = os.environ.get("TMPDIR") or "/dev/shm"
    rows: list[Row] = []
    for number, (name, case) in enumerate(CASES.items(), 1):
        progress(f"[{number}/{len(CASES)}] {name}")
        with tempfile.TemporaryDirectory(prefix="kvconn-bench-", dir=parent) as folder:
            rows += _measure(name, case, folder, repeat)
    if as_json:
        print(json.dumps([row._asdict() for row in rows]))
    else:
        line = "{:<27}{:<12}{:>5}{:>12}{:>11}{:>7}".format
        print(f"{os.cpu_count()} CPU cores, SGLang {standalone.VERSION}, in {parent}\n")
        print(line("shape", "back end", "MiB", "write GB/s", "read GB/s", "exact"))
        for row in rows:
            speeds = f"{row.write_gbps:.2f}", f"{row.read_gbps:.2f}"
            print(line(*row[:2], row.bytes >> 20, *speeds, "yes" if row.exact else "NO"))
    return 0 if all(row.exact for row in rows) else 1


def _measure(name: str, case: Case, folder: str, repeat: int) -> Iterator[Row]:
    """The back ends take turns, so that a drift in the machine's speed falls on all alike."""
    page_bytes = 2 * case.layers * case.heads * sum(case.widths) * case.page_size
    count = PROMPT_BYTES // page_bytes
    pool = standalone.host_pool(*case[:4], 2 * count, case.layout)
    pool.kv_buffer.view(-1).view(torch.int64).random_(-(1 << 63), None)
    starts = torch.tensor(random.Random(0).sample(range(2 * count), 2 * count)) * case.page_size
    source, dest = (starts[:, None] + torch.arange(case.page_size)).view(2, -1)
    writes, reads, wrong = defaultdict(list), defaultdict(list), set()
    with ExitStack() as stack:
        drivers = _drivers(pool, folder, stack)
        for turn in range(repeat + 1):
            for label, driver in random.Random(turn).sample([*drivers.items()], len(drivers)):
                keys = [os.urandom(32).hex() for _ in range(count)]
                for page in _pages(pool, dest):
                    page.fill(-1)
                writes[label].append(_seconds(driver.write, keys, source))
                reads[label].append(_seconds(driver.read, keys, dest))
                if not all(map(np.array_equal, _pages(pool, source), _pages(pool, dest))):
                    wrong.add(label)
                driver.backend.clear()
    size = count * page_bytes
    for label in drivers:
        speeds = (size / statistics.median(runs[label][1:]) / 1e9 for runs in (writes, reads))
        write, read = (round(speed, 3) for speed in speeds)
        yield Row(name, label, size, write, read, label not in wrong)


def _drivers(pool: Any, folder: str, stack: ExitStack) -> dict[str, Driver]:
    def create(kind: str, extra_config: dict[str, Any]) -> Any:
        return stack.enter_context(closing(standalone.create_backend(kind, pool, extra_config)))

    options = {"store": f"file://{folder}", "store_size": 2 * PROMPT_BYTES, "timeout": "1min"}
    ours = create("dynamic", standalone.SELECTION | options)
    file = create("file", {"file_storage_path": folder})
    fast = create("fast_file", {"file_storage_path": folder, "read_workers": thread_count()})
    return {
        "kvconn": Driver(ours, pool, "v1"),
        "file": Driver(file, pool, "plain"),
        "file, best": Driver(file, pool, "best"),
        "fast_file": Driver(fast, pool, "v1"),
    }


def _pages(pool: Any, slots: torch.Tensor) -> Iterator[np.ndarray]:
    for start in slots[:: pool.page_size].tolist():
        yield pool.get_data_page(start, flat=False).view(torch.int64).numpy()


def _seconds(
    move: Callable[[list[str], torch.Tensor], bool], keys: list[str], slots: torch.Tensor
) -> float:
    batches, began = slots.split(BATCH_PAGES * len(slots) // len(keys)), time.perf_counter()
    for number, batch in enumerate(batches):
        if not move(keys[number * BATCH_PAGES :][:BATCH_PAGES], batch):
            raise ValueError("a back end missed a page; is the folder's file system full?")
    return time.perf_counter() - began

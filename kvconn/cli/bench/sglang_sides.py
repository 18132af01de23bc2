"""The two child processes of `kvconn bench --sglang handoff`, each with one of SGLang's pools.

A backend reads its environment when it is imported, so a side imports SGLang only after it has
set that environment.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

from kvconn.cli.bench.sample import DEST_SEED, SOURCE_SEED, VALUE_BYTES, random_bits
from kvconn.cli.bench.shapes import TINY_LLAMA, Shape
from kvconn.net.sockets import LOOPBACK
from kvconn.store.backends.mooncake.sockets import keep_on_loopback, open_sockets

POOL_TIMES_REQUEST = 4  # In a pool of this size, few of a request's pages are neighbours.
POISON = -1
ENVIRONMENT = {
    "SGLANG_HOST_IP": LOOPBACK,
    "MC_TCP_BIND_ADDRESS": LOOPBACK,
    "UCX_NET_DEVICES": "lo",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "HF_HUB_OFFLINE": "1",
}


class Backend(NamedTuple):
    """A value of SGLang's --disaggregation-transfer-backend, and the variables that set it up."""

    name: str
    environment: Mapping[str, str]


class Request(NamedTuple):
    """A prompt of whole pages, which lie at random in each side's pool."""

    shape: Shape
    pages: int

    @property
    def nbytes(self) -> int:
        shape = self.shape
        values = shape.layers * shape.heads * shape.width * shape.block_size
        return self.pages * values * VALUE_BYTES

    @property
    def pool_pages(self) -> int:
        return POOL_TIMES_REQUEST * self.pages

    def table(self, seed: int) -> np.ndarray:
        """Return the request's pages in one pool. SGLang never gives page 0 to a request."""
        shuffled = np.random.default_rng(seed).permutation(np.arange(1, self.pool_pages))
        return shuffled[: self.pages].astype(np.int32)


class Arrival(NamedTuple):
    time: float  # From `time.monotonic`, which all processes of a host share.
    exact: bool


def write_model(folder: Path) -> None:
    """Write what SGLang's arguments and kvconn's identity need of a model. Nothing loads it."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    save_file({"weight": torch.zeros(1)}, folder / "model.safetensors")


class _Side:
    """What both processes have. All that a process prints goes to the file `log`."""

    mode: str

    def __init__(self, model: Path, device: str, backend: Backend, log: Path) -> None:
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        os.environ.update(ENVIRONMENT)
        os.environ.update(backend.environment)
        if device == "cpu":
            os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # SGLang chooses its kernels by what it sees.
        from kvconn.engines.sglang import transfer_rig

        self._rig = transfer_rig
        self._device = device
        sockets_before = open_sockets()
        transfer_rig.configure(str(model), device, self.mode, backend.name)
        if backend.name.startswith("mooncake"):
            keep_on_loopback(open_sockets() - sockets_before)
        self._synchronize()  # This makes the CUDA context, which is slow too.

    def ping(self) -> None:
        """Do nothing. The answer shows that the process has started."""

    def _make_pool(self, request: Request) -> Any:
        shape = request.shape
        widths = [shape.width] if shape.mla else [shape.width // 2] * 2
        return self._rig.DevicePool(
            shape.layers, shape.heads, widths, shape.block_size, request.pool_pages
        )

    def _random_pages(self, request: Request, pool: Any) -> torch.Tensor:
        """Return the request's KV, indexed [buffer, page, word]. Both sides get the same."""
        page_values = pool.buffers[0][0].nbytes // VALUE_BYTES
        size = (len(pool.buffers), request.pages, page_values)
        return random_bits(size, self._device, SOURCE_SEED).view(torch.int64)

    def _synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()


class SglangPrefiller(_Side):
    """The prefiller's process, which sends the same pages for every request."""

    mode = "prefill"

    def prepare(self, request: Request, bootstrap_port: int) -> None:
        pool = self._make_pool(request)
        self._table = request.table(SOURCE_SEED)
        for buffer, pages in zip(pool.buffers, self._random_pages(request, pool), strict=True):
            buffer[self._table] = pages
        self._synchronize()
        self._side = self._rig.PrefillSide(pool, bootstrap_port)

    def send(self, room: int, chunks: int = 1) -> float:
        """Send the request with the room as its first token. Return the time of the start."""
        return float(self._side.send(room, np.array_split(self._table, chunks), room))


class SglangDecoder(_Side):
    """The decoder's process, which checks its whole pool after every request."""

    mode = "decode"

    def prepare(self, request: Request, bootstrap_port: int) -> None:
        self._pool = self._make_pool(request)
        self._table = request.table(DEST_SEED)
        self._expected = self._random_pages(request, self._pool)
        for buffer in self._pool.buffers:
            buffer.fill_(POISON)
        self._synchronize()
        self._side = self._rig.DecodeSide(self._pool, bootstrap_port)

    def receive(self, room: int) -> Arrival:
        arrived = self._side.receive(room, self._table)
        return Arrival(arrived, self.check_and_poison() and self._side.first_token() == room)

    def check_and_poison(self) -> bool:
        """Tell whether the request's pages are right and all others untouched, and reset them."""
        exact = True
        for buffer, expected in zip(self._pool.buffers, self._expected, strict=True):
            exact &= torch.equal(buffer[self._table], expected)
            buffer[self._table] = POISON
            exact &= bool((buffer == POISON).all())
        self._synchronize()
        return exact

"""The ways in which tests hand off, a faulty network, and both ends of a connection."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import pytest

from kvconn.cache.sharding import assign
from kvconn.errors import TransferError
from kvconn.handoff.transports.base import RowRange
from kvconn.net import sockets
from kvconn.net.connection import Connection
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, until

SOURCE = Geometry(heads=4, widths=(128, 64), blocks=96, layout="LBHNC")
SMALL_RING = {"ring_size": "128KiB"}  # A slot holds 7 tokens, so most loads reuse every slot.
TCP = {"backend": "tcp"}
ENCRYPT = {"encrypt": True}
SMALL_TCP = TCP | SMALL_RING | {"tcp_sockets": 2}
SMALL_NCCL = {"backend": "nccl", "nccl_staging": "128KiB"}
NIXL = {"backend": "nixl"}
SMALL_NIXL = NIXL | {"nixl_staging": "128KiB"}


class Way(NamedTuple):
    """One way to hand off: the two devices, and a prefiller's options that select a transport."""

    source: str
    dest: str
    backend: str  # What a result is expected to report.
    options: dict
    vmm: bool = False  # The prefiller's cache is VMM memory.
    map_gpu: bool = True  # The decoder's option.

    def decoder(self, geometry, **options):
        backend = self.options.get("backend", "auto")
        encrypt = self.options.get("encrypt", False)
        options.setdefault("map_gpu", self.map_gpu)
        return Decoder(geometry, self.dest, backend=backend, encrypt=encrypt, **options)


WAYS = {
    "cpu": Way("cpu", "cpu", "shm-ring", SMALL_RING),
    "gpu-ipc": Way("cuda", "cuda", "shm", {}),
    "gpu-vmm": Way("cuda", "cuda", "shm", {}, vmm=True),
    "gpu-ring": Way("cuda", "cuda", "shm-ring", SMALL_RING | {"map_gpu": False}),
    "gpu-to-cpu": Way("cuda", "cpu", "shm-ring", SMALL_RING),
    "cpu-to-gpu": Way("cpu", "cuda", "shm-ring", SMALL_RING),
    "tcp": Way("cpu", "cpu", "tcp", SMALL_TCP),
    "encrypted": Way("cpu", "cpu", "tcp", SMALL_TCP | ENCRYPT),
    "gpu-encrypted": Way("cuda", "cuda", "tcp", TCP | ENCRYPT),
    "gpu-tcp": Way("cuda", "cuda", "tcp", TCP),
    "gpu-tcp-to-cpu": Way("cuda", "cpu", "tcp", SMALL_TCP),
    "cpu-tcp-to-gpu": Way("cpu", "cuda", "tcp", SMALL_TCP),
    "gpu-nccl": Way("cuda", "cuda", "nccl", SMALL_NCCL),
    "nixl": Way("cpu", "cpu", "nixl", SMALL_NIXL),
    "gpu-nixl": Way("cuda", "cuda", "nixl", SMALL_NIXL),
    "gpu-nixl-host": Way("cuda", "cuda", "nixl", SMALL_NIXL | {"map_gpu": False}, map_gpu=False),
}
# These cover each transport on each device, for tests that are too slow to run in every way.
EACH_BACKEND = ("cpu", "tcp", "nixl", "gpu-ipc", "gpu-tcp", "gpu-nccl", "gpu-nixl")
SLOW_WAYS = ("nixl", "encrypted")  # The quick set starts no processes for these.


def ways(*names):
    """Return names from WAYS as test parameters, marking those that need a GPU or are slow."""
    return [pytest.param(name, marks=_marks_of(name)) for name in names]


def _marks_of(name):
    if "gpu" in name:
        return [pytest.mark.gpu]
    return [pytest.mark.slow] if name in SLOW_WAYS else []


def allow_ucx_tcp(monkeypatch):
    """Make the NIXL agents that start from now on, in child processes too, read over TCP."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_PROTOS", "all")


def released(prefiller, *names):
    """Wait for as many leases to end in a child process, and return whether they are these."""
    ended = []

    def enough_have_ended():
        ended.extend(prefiller.call("ended"))
        return len(ended) >= len(names)

    until(enough_have_ended)
    return sorted(ended) == sorted(names)


def sharded(model, tp, stages):
    """Return the geometry of each rank. `stages` lists the layers of each pipeline stage."""
    heads_per_rank = max(1, model.heads // tp)
    return [
        replace(
            model,
            layers=layers,
            heads=heads_per_rank,
            first_head=rank * model.heads // tp,
            total_heads=model.heads,
        )
        for layers in stages
        for rank in range(tp)
    ]


def open_reader(decoder, endpoint):
    """Connect a decoder's rank to a prefiller's. No session will ever close this reader."""
    decoder.connector.synchronize()  # A bare reader waits for no fence.
    slices = tuple(assign([endpoint.cache], decoder.cache.spec)[0])
    reader = decoder.connector.transports.connect(endpoint, (slices,), "the prefiller")
    decoder.callback(reader.close)
    return reader


def read(reader, tokens, blocks):
    """Copy the tokens in some of the prefiller's blocks to the same blocks of the decoder."""
    reader.read(RowRange(0, blocks, blocks, 0, tokens))


class Freezer:
    """Stops each thread whose name begins with "frozen" at one method, until `thaw`."""

    def __init__(self, monkeypatch, owner, name):
        self._stopped = threading.Semaphore(0)
        self._thawed = threading.Event()
        method = getattr(owner, name)

        def call_unless_frozen(*args):
            if threading.current_thread().name.startswith("frozen") and not self._thawed.is_set():
                self._stopped.release()
                self._thawed.wait()
            return method(*args)

        monkeypatch.setattr(owner, name, call_unless_frozen)

    def stops_another(self, timeout):
        """Wait for one more thread to stop, and return whether one did."""
        return self._stopped.acquire(timeout=timeout)

    def thaw(self):
        self._thawed.set()


def run_both_ends(
    first, second, secrets=(b"secret", b"secret"), encrypt=(False, False), timeout=0.5
):
    """Run two functions at the two ends of a connection.

    Return, for each, what it returned or the error that its end raised.
    """

    def run(action, end, secret, dialled, encrypts):
        with end:
            try:
                connection = Connection(end, "test", secret, timeout, dialled, encrypt=encrypts)
                return action(connection)
            except (TransferError, TimeoutError) as error:
                return error

    with ThreadPoolExecutor(2) as pool:
        ends = socket.socketpair()
        return list(pool.map(run, (first, second), ends, secrets, (True, False), encrypt))


class FaultyNetwork:
    """Relays the TCP connections that a decoder makes, and can harm what the prefiller sends."""

    def __init__(self, monkeypatch):
        self.fault = None  # This is "flip" or "cut" while a fault has yet to happen.
        self._bytes_until_fault = 0
        self._real_dial = sockets.dial
        monkeypatch.setattr(sockets, "dial", self._dial)

    def flip_bit(self, after):
        """Flip one bit, once the prefiller has sent `after` more bytes."""
        self._bytes_until_fault = after
        self.fault = "flip"

    def cut(self, after):
        """Break one connection, once the prefiller has sent about `after` more bytes."""
        self._bytes_until_fault = after
        self.fault = "cut"

    def _dial(self, address, timeout):
        to_prefiller = self._real_dial(address, None)
        to_decoder, decoder_end = socket.socketpair()
        self._start_relay(to_prefiller, to_decoder, faulty=True)
        self._start_relay(to_decoder, to_prefiller, faulty=False)
        return decoder_end

    def _start_relay(self, source, dest, faulty):
        threading.Thread(target=self._relay, args=(source, dest, faulty), daemon=True).start()

    def _relay(self, source, dest, faulty):
        with source, contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                fault = self._harm(data) if faulty else None
                if fault == "cut":
                    break
                dest.sendall(data)
            dest.shutdown(socket.SHUT_RDWR)

    def _harm(self, data):
        """Return the fault if it falls within `data`, in which case a bit is flipped in place."""
        fault = self.fault
        if fault is None:
            return None
        offset = self._bytes_until_fault
        self._bytes_until_fault = offset - len(data)
        if offset >= len(data):
            return None
        self.fault = None
        if fault == "flip":
            data[offset] ^= 0x80
        return fault

import contextlib
import socket
import threading
from dataclasses import replace
from typing import NamedTuple

import pytest

from kvconn.net import sockets
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, until

SOURCE = Geometry(heads=4, widths=(128, 64), blocks=96, layout="LBHNC")
SMALL_RING = {"ring_size": "128KiB"}  # 7 tokens a slot, so that every request laps it
TCP = {"backend": "tcp"}
SMALL_TCP = TCP | SMALL_RING | {"tcp_sockets": 2}
SMALL_NCCL = {"backend": "nccl", "nccl_staging": "128KiB"}


class Way(NamedTuple):
    source: str
    dest: str
    backend: str
    options: dict
    vmm: bool = False

    def decoder(self, geometry, **options):
        chosen = self.options.get("backend", "auto")
        return Decoder(geometry, self.dest, backend=chosen, **options)


WAYS = {
    "cpu": Way("cpu", "cpu", "shm-ring", SMALL_RING),
    "gpu-ipc": Way("cuda", "cuda", "shm", {}),
    "gpu-vmm": Way("cuda", "cuda", "shm", {}, vmm=True),
    "gpu-ring": Way("cuda", "cuda", "shm-ring", SMALL_RING | {"map_gpu": False}),
    "gpu-to-cpu": Way("cuda", "cpu", "shm-ring", SMALL_RING),
    "cpu-to-gpu": Way("cpu", "cuda", "shm-ring", SMALL_RING),
    "tcp": Way("cpu", "cpu", "tcp", SMALL_TCP),
    "gpu-tcp": Way("cuda", "cuda", "tcp", TCP),
    "gpu-tcp-to-cpu": Way("cuda", "cpu", "tcp", SMALL_TCP),
    "cpu-tcp-to-gpu": Way("cpu", "cuda", "tcp", SMALL_TCP),
    "gpu-nccl": Way("cuda", "cuda", "nccl", SMALL_NCCL),
}
EACH_BACKEND = "cpu", "tcp", "gpu-ipc", "gpu-tcp", "gpu-nccl"


def ways(*names):
    return [pytest.param(n, marks=[pytest.mark.gpu] * ("gpu" in n)) for n in names]


def released(prefiller, *names):
    ended = []
    until(lambda: ended.extend(prefiller.call("ended")) or len(ended) >= len(names))
    return sorted(ended) == sorted(names)


def sharded(model, tp, stages):
    heads, total = max(1, model.heads // tp), model.heads
    shard = {"heads": heads, "total_heads": total}
    return [
        replace(model, layers=layers, first_head=rank * total // tp, **shard)
        for layers in stages
        for rank in range(tp)
    ]


class Wire:
    """Stands between a decoder and its prefiller, and can do harm once at a byte of the reply."""

    def __init__(self, monkeypatch):
        self.harm, self.at, self._dial = None, 0, sockets.dial
        monkeypatch.setattr(sockets, "dial", self.dial)

    def dial(self, address, timeout):
        far, (near, ours) = self._dial(address, None), socket.socketpair()
        for ends in (far, near, True), (near, far, False):
            threading.Thread(target=self.pass_on, args=ends, daemon=True).start()
        return ours

    def pass_on(self, source, dest, reply):
        with source, contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if reply and self.harm:
                    if self.at < len(data):
                        harm, self.harm = self.harm, None
                        if harm == "cut":
                            break
                        data[self.at] ^= 0x80
                    self.at -= len(data)
                dest.sendall(data)
            dest.shutdown(socket.SHUT_RDWR)

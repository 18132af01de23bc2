"""The two processes of a hand-off. The hand-off uses only the public API."""

import mmap
import os
import socket
import time
import uuid
from array import array
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import kvconn
from kvconn.cli.bench import links, parts
from kvconn.cli.bench.sample import Sample
from kvconn.cli.bench.shapes import Shape
from kvconn.handoff.transports.nccl.bindings import unique_id

MODEL = {"weights": "random"}
SOURCE_SEED, DEST_SEED = 1, 2


class Side:
    sample: Sample

    def __init__(self, device: str) -> None:
        os.dup2(2, 1)  # libraries print, and standard output is for the results
        # NCCL takes two ranks on one GPU only if they pass for two hosts.
        os.environ["NCCL_HOSTID"] = f"kvconn-bench-{os.getpid()}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        self.device, self.stack = device, ExitStack()

    def open(self, options: dict[str, Any]) -> None:
        self.prompt = array("i", range(self.sample.tokens))  # as vLLM holds a prompt
        self.connector = self.stack.enter_context(kvconn.Connector(self.sample.cache, **options))

    def close(self) -> None:
        self.stack.close()

    def host_memory(self) -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def move_nccl(self, name: bytes, role: int, size: int, repeat: int) -> float:
        return links.move_nccl(name, role, self.sample.memory, size, repeat)


class Prefiller(Side):
    def prepare(self, shape: Shape, tokens: int) -> None:
        self.sample = Sample(shape, tokens, self.device, SOURCE_SEED)

    def open(self, options: dict[str, Any]) -> None:
        super().open(options)
        self.producer = self.stack.enter_context(
            kvconn.Producer(MODEL, [self.connector.endpoint], lease="1h")
        )

    def listen(self) -> int:
        self.server = socket.create_server(("127.0.0.1", 0))
        return int(self.server.getsockname()[1])

    def send_sockets(self, sockets: int, size: int) -> None:
        links.send_sockets(self.server, sockets, size)

    def nccl_name(self) -> bytes:
        return unique_id()

    def offer(self, count: int, pause: float) -> tuple[list[str], list[float]]:
        """Tickets, and the seconds that each took."""
        tickets, seconds = [], []
        for request_id in [str(uuid.uuid4()) for _ in range(count)]:
            _rest(pause)
            began = time.perf_counter()
            tickets.append(
                self.producer.offer(request_id, self.prompt, self.sample.blocks, written=True)
            )
            seconds.append(time.perf_counter() - began)
        return tickets, seconds

    def collect(self, count: int) -> float:
        """The seconds that it takes, for each, to learn that `count` leases have ended."""
        seconds, left, deadline = 0.0, count, time.monotonic() + 10
        while left:
            began = time.perf_counter()
            left -= len(self.producer.ended())
            seconds += time.perf_counter() - began
            if time.monotonic() > deadline:
                raise kvconn.TransferError("a release never reached the prefiller")
            _rest(0.001 * bool(left))
        return seconds / count


class Decoder(Side):
    def prepare(self, shape: Shape, tokens: int) -> tuple[int, int]:
        self.sample = Sample(shape, tokens, self.device, DEST_SEED)
        self.expected = Sample(shape, tokens, self.device, SOURCE_SEED)
        self.sample.poison()
        if self.sample.equals(self.expected):
            raise RuntimeError("the check of exactness passes on a poisoned cache")
        return self.sample.tokens, self.sample.nbytes

    def open(self, options: dict[str, Any]) -> None:
        super().open(options)
        self.consumer = self.stack.enter_context(
            kvconn.Consumer(MODEL, [self.connector.endpoint], **options)
        )

    def load(self, tickets: list[str], pause: float) -> tuple[str | None, list[float], bool]:
        """The back end, the seconds that each load took, and whether the cache ended up exact."""
        self.sample.poison()
        runs = [self._load("request", ticket, pause) for ticket in tickets]
        return runs[-1][0], [seconds for _, seconds in runs], self.sample.equals(self.expected)

    def check(self, tickets: list[str]) -> bool:
        """Whether every one of the loads is exact. They are not timed."""
        return all([self.load([ticket], 0)[2] for ticket in tickets])

    def _load(self, request_id: str, ticket: str, pause: float) -> tuple[str | None, float]:
        _rest(pause)
        began = time.perf_counter()
        self.consumer.claim(request_id, ticket, self.prompt)
        load = kvconn.Load(request_id, self.consumer.grant(request_id), self.sample.blocks)
        self.connector.bind(kvconn.Step([load]))
        self.connector.start_loads()
        self.connector.clear()
        (result,) = self.connector.poll(timeout=600)
        self.consumer.release(request_id)
        seconds = time.perf_counter() - began
        if result.error:
            raise kvconn.TransferError(result.error)
        return result.backend, seconds

    def gpu_memory(self) -> int:
        """Of the whole GPU, so that it counts both processes and what the driver takes for them."""
        free, total = torch.cuda.mem_get_info() if self.device == "cuda" else (0, 0)
        return total - free

    def receive_sockets(self, port: int, sockets: int, size: int, repeat: int) -> float:
        return links.receive_sockets(port, sockets, size, repeat)

    def copy_limit(self, repeat: int) -> float:
        return parts.copy_limit(self.expected, self.sample, repeat)

    def kernel(self, repeat: int) -> tuple[float, bool]:
        return parts.kernel(self.expected, self.sample, repeat)

    def convert(self, shape: Shape, repeat: int) -> tuple[int, float, float, bool]:
        """For a decoder of another shape: the bytes, and then as `copy_limit` and `kernel`."""
        dest = Sample(shape, self.expected.tokens, self.device, DEST_SEED)
        limit = parts.copy_limit(self.expected, dest, repeat)
        return dest.nbytes, limit, *parts.kernel(self.expected, dest, repeat)

    def legs(self, repeat: int) -> tuple[list[float], bool]:
        return parts.legs(self.expected, self.sample, repeat)

    def hardware(self) -> str:
        name = torch.cuda.get_device_name() if self.device == "cuda" else "no GPU"
        return f"{name}, {os.cpu_count()} CPU cores, torch {torch.__version__}"


def _rest(seconds: float) -> None:
    if seconds:  # even a sleep of zero gives up the core
        time.sleep(seconds)

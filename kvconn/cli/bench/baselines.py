"""What a hand-off is compared with. None of it uses kvconn's transports.

The limits are a contiguous copy, plain sockets and one plain NCCL send. The peer is NIXL.
"""

import ctypes
import os
import socket
import statistics
import time
import uuid
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch

from kvconn.cli.bench.sample import (
    DEST_SEED,
    QUICK_SECONDS,
    SOURCE_SEED,
    VALUE_BYTES,
    WARM_UP_RUNS,
    Sample,
    Timing,
    quick_runs,
    time_in_turn,
)
from kvconn.cli.bench.shapes import Shape
from kvconn.cli.child import print_to_stderr
from kvconn.copy import driver
from kvconn.executor import Executor
from kvconn.handoff.transports.nccl.bindings import Communicator
from kvconn.net.sockets import LOOPBACK

# Copies on one device are timed this many at a time, or launching would cost as much as copying.
BURST = 10
DEADLINE_SECONDS = 120
NIXL_DEADLINE_SECONDS = 60
# Without the first of these, NIXL falls back to TCP between two processes on one GPU.
NIXL_ENVIRONMENT = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_NET_DEVICES": "lo"}


def time_contiguous_copy(source: Sample, dest: Sample, repeat: int) -> float:
    """Time a contiguous copy of as many bytes as `dest`'s request has. A CPU uses one core."""
    target = dest.contiguous()
    origin = source.contiguous()[: len(target)]

    def copy_on_cpu() -> None:
        ctypes.memmove(target.data_ptr(), origin.data_ptr(), target.nbytes)

    def copy_burst_on_gpu() -> None:
        for _ in range(BURST):
            target.copy_(origin)

    if origin.is_cuda:
        return time_in_turn(dest, repeat, copy_burst_on_gpu)[0] / BURST
    return time_in_turn(dest, repeat, copy_on_cpu)[0]


def serve_plain_sockets(server: socket.socket, sockets: int, size: int) -> None:
    """Accept `sockets` connections, and send each its part of `size` bytes whenever it asks."""

    def serve(part: np.ndarray) -> None:
        connection, _ = server.accept()
        with connection:
            while connection.recv(1):
                connection.sendall(part.data)

    parts = np.ones((sockets, size // sockets), np.uint8)
    server.settimeout(DEADLINE_SECONDS)
    with server, closing(Executor("kvconn-bench", sockets)) as executor:
        for future in [executor.submit(serve, part) for part in parts]:
            future.result()


def time_plain_sockets(port: int, sockets: int, size: int, repeat: int) -> float:
    """Time the receipt of `size` bytes from `serve_plain_sockets`, into host memory."""

    def receive(connection: socket.socket, part: np.ndarray) -> None:
        connection.sendall(b"\0")
        if connection.recv_into(part.data, 0, socket.MSG_WAITALL) != len(part):
            raise OSError("the plain sockets' sender hung up")

    parts = np.ones((sockets, size // sockets), np.uint8)
    seconds = []
    with ExitStack() as stack:
        executor = stack.enter_context(closing(Executor("kvconn-bench", sockets)))
        connections = [
            stack.enter_context(socket.create_connection((LOOPBACK, port))) for _ in parts
        ]
        for _ in range(WARM_UP_RUNS + repeat):
            began = time.perf_counter()
            futures = [
                executor.submit(receive, connection, part)
                for connection, part in zip(connections, parts, strict=True)
            ]
            for future in futures:
                future.result()
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[WARM_UP_RUNS:])


def time_plain_nccl(
    unique_id: bytes, role: int, memory: torch.Tensor, size: int, repeat: int
) -> float:
    """Time one send or receive of `size` bytes, with NCCL's default settings."""
    seconds = []
    with driver.on_device(memory.device.index):
        communicator = Communicator(unique_id, role, max_blocks=None)
        try:
            for _ in range(1 + repeat):  # The first run warms up.
                began = time.perf_counter()
                communicator.post(memory.data_ptr(), size)
                while not communicator.take_ended():
                    if time.perf_counter() - began > DEADLINE_SECONDS:
                        raise OSError("a plain NCCL send did not end")
                seconds.append(time.perf_counter() - began)
            time.sleep(0.2)  # The last bytes must leave before the abort.
        finally:
            communicator.abort()
    return statistics.median(seconds[1:])


class NixlSource(NamedTuple):
    """What a NIXL reader must know of the process that it reads from."""

    metadata: bytes
    address: int


class NixlSide:
    """A NIXL agent and its one registered cache, in a child process.

    One side serves and the other reads. The reader prepares its descriptors ahead, as vLLM does.
    """

    def __init__(self, device: str, over_tcp: bool) -> None:
        print_to_stderr()
        os.environ.update(NIXL_ENVIRONMENT)
        if over_tcp and device == "cuda":
            os.environ["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "off"
        elif over_tcp:
            os.environ["UCX_TLS"] = "tcp"
        os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        from nixl._api import nixl_agent, nixl_agent_config  # It reads the environment.

        self._device = device
        self._memory_type = "VRAM" if device == "cuda" else "DRAM"
        self._agent = nixl_agent(str(uuid.uuid4()), nixl_agent_config(backends=["UCX"]))
        self._registration: object = None

    def serve(self, shape: Shape, tokens: int) -> NixlSource:
        sample = Sample(shape, tokens, self._device, SOURCE_SEED)
        self._register(sample)
        return NixlSource(self._agent.get_agent_metadata(), sample.memory.data_ptr())

    def read(self, shape: Shape, tokens: int, source: NixlSource, repeat: int) -> Timing:
        """Time a read of the same pages that a hand-off moves."""
        agent = self._agent
        expected = Sample(shape, tokens, self._device, SOURCE_SEED)
        dest = Sample(shape, tokens, self._device, DEST_SEED)
        self._register(dest)
        remote_agent = agent.add_remote_agent(source.metadata)
        local = self._prepare_descriptors("NIXL_INIT_AGENT", dest.memory.data_ptr(), dest)
        remote = self._prepare_descriptors(remote_agent, source.address, dest)
        local_indices = _descriptor_indices(dest)
        remote_indices = _descriptor_indices(expected)

        def transfer() -> None:
            handle = agent.make_prepped_xfer("READ", local, local_indices, remote, remote_indices)
            state = agent.transfer(handle)
            deadline = time.monotonic() + NIXL_DEADLINE_SECONDS
            while state == "PROC" and time.monotonic() < deadline:
                state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise OSError(f"NIXL's read ended in state {state}")
            agent.release_xfer_handle(handle)

        dest.poison()
        (seconds,) = time_in_turn(dest, repeat, transfer)
        if seconds < QUICK_SECONDS:
            (seconds,) = time_in_turn(dest, quick_runs(repeat), transfer)
        agent.release_dlist_handle(local)
        agent.release_dlist_handle(remote)
        agent.remove_remote_agent(remote_agent)
        return Timing(seconds, dest.equals(expected))

    def _register(self, sample: Sample) -> None:
        if self._registration is not None:
            self._agent.deregister_memory(self._registration)
        self._registration = self._agent.register_memory(sample.memory)
        self._sample = sample  # The memory must live for as long as it is registered.

    def _prepare_descriptors(self, agent_name: str, address: int, like: Sample) -> Any:
        """Describe each page of a cache, or each block if a block's layers are adjacent."""
        block_axis = 0 if like.shape.block_outermost else 1
        size = like.memory.stride(block_axis) * VALUE_BYTES
        count = like.memory.nbytes // size
        rows = np.zeros((count, 3), np.uint64)  # The columns are address, length and device.
        rows[:, 0] = np.arange(count) * size + address
        rows[:, 1] = size
        descriptors = self._agent.get_xfer_descs(rows, self._memory_type)
        return self._agent.prep_xfer_dlist(agent_name, descriptors)


def _descriptor_indices(sample: Sample) -> np.ndarray:
    """Return the numbers of the descriptors that cover the sample's request."""
    layers = np.arange(1 if sample.shape.block_outermost else sample.shape.layers)
    indices = layers[:, None] * sample.cache.num_blocks + sample.blocks
    return indices.ravel().astype(np.int32)

"""The limits of the links between two processes: plain sockets, and one plain NCCL send."""

import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch

from kvconn.copy import driver
from kvconn.handoff.transports.nccl.bindings import Communicator

DEADLINE_SECONDS = 120


def send_sockets(server: socket.socket, sockets: int, size: int) -> None:
    """Send each socket's part of `size` bytes whenever it asks, until it hangs up."""

    def send(part: np.ndarray) -> None:
        connection, _ = server.accept()
        with connection:
            while connection.recv(1):
                connection.sendall(part.data)

    server.settimeout(DEADLINE_SECONDS)
    with server, ThreadPoolExecutor(sockets) as pool:
        list(pool.map(send, np.ones((sockets, size // sockets), np.uint8)))


def receive_sockets(port: int, sockets: int, size: int, repeat: int) -> float:
    """The median seconds for `size` bytes, from host memory to host memory."""

    def receive(connection: socket.socket, part: np.ndarray) -> None:
        connection.sendall(b"\0")
        if connection.recv_into(part.data, 0, socket.MSG_WAITALL) != len(part):
            raise OSError("the plain sockets' sender hung up")

    parts, seconds = np.ones((sockets, size // sockets), np.uint8), []
    with ExitStack() as stack, ThreadPoolExecutor(sockets) as pool:
        ends = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in parts]
        for _ in range(repeat + 2):
            began = time.perf_counter()
            list(pool.map(receive, ends, parts))
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[2:])


def move_nccl(name: bytes, role: int, memory: torch.Tensor, size: int, repeat: int) -> float:
    """The median seconds for one send or receive of `size` bytes, with NCCL's own settings."""
    seconds = []
    with driver.on_device(memory.device.index):
        communicator = Communicator(name, role, max_blocks=None)
        try:
            for _ in range(repeat + 1):
                began = time.perf_counter()
                communicator.post(memory.data_ptr(), size)
                while not communicator.take_ended():
                    if time.perf_counter() - began > DEADLINE_SECONDS:
                        raise OSError("a plain NCCL send did not end")
                seconds.append(time.perf_counter() - began)
            time.sleep(0.2)  # for the last bytes to leave before the abort
        finally:
            communicator.abort()
    return statistics.median(seconds[1:])

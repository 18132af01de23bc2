"""The networking that Mooncake's client lacks: probes, progress, and listening on loopback."""

import logging
import os
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.errors import Cause, Failure, StoreError
from kvconn.net import sockets

log = logging.getLogger(__name__)

# The fields tcpi_bytes_acked and tcpi_bytes_received of Linux's struct tcp_info.
_TCP_BYTE_COUNTS = struct.Struct("120xQQ")


class OpenSocket(NamedTuple):
    """One of this process's sockets. Descriptors are reused, so `target` tells two apart."""

    fd: int
    target: str  # Its link in /proc, which holds its inode.


def probe(server_name: str, host: str, port: int, timeout: float) -> str:
    """Raise StoreError unless a server is running. Return this host's address on the way to it."""
    try:
        with socket.create_connection((host, port), timeout) as connection:
            local_ip = connection.getsockname()[0]
            # The kernel accepts connections for a frozen server too. Only a running one hangs up.
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
            return local_ip
    except TimeoutError:
        raise StoreError(f"{server_name} does not answer", cause=Cause.TIMEOUT) from None
    except ConnectionRefusedError:
        message = f"{server_name} refuses connections; start it"
        raise StoreError(message, cause=Cause.CONNECTION) from None
    except (OSError, UnicodeError) as error:
        reason, cause = Failure.of(error)
        raise StoreError(f"{server_name} is unreachable ({reason})", cause=cause) from None


def own_ip(options: Options) -> str:
    """Return the IP address for the option `host`, which may also be a name or a subnet."""
    try:
        with sockets.listen(replace(options, ports=None))[0] as server:
            return server.getsockname()[0]
    except ValueError as error:
        raise StoreError(str(error)) from None


def open_sockets() -> set[OpenSocket]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # The descriptor may have been closed meanwhile.
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target.startswith("socket:"):
                found.add(OpenSocket(int(fd), target))
    return found


def bytes_moved() -> int:
    """Return the bytes that this process has exchanged with Mooncake's clients over TCP.

    Only the kernel's counts show that a transfer is moving. Connections that have closed are
    left out, so the sum can also fall.
    """
    total = 0
    with suppress(OSError):  # The process may have no descriptor to spare.
        for candidate in open_sockets():
            with suppress(OSError, ValueError, struct.error), _duplicate(candidate) as copy:
                if _is_tcp(copy) and _is_mooncake_port(copy.getpeername()[1]):
                    size = _TCP_BYTE_COUNTS.size
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, size)
                    total += sum(_TCP_BYTE_COUNTS.unpack(info))
    return total


def keep_on_loopback(new_sockets: Iterable[OpenSocket]) -> None:
    """Bind the listeners that a client's setup has opened to the loopback device.

    Mooncake listens on all interfaces whatever address it is given, and lets anyone read and write.
    """
    restricted = False
    for new in new_sockets:
        with suppress(OSError, ValueError), _duplicate(new) as copy:
            if _is_mooncake_listener(copy):
                copy.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                restricted = True
    if not restricted:
        log.warning("kvconn: Mooncake listens on all interfaces, and asks for no password")


def _duplicate(original: OpenSocket) -> socket.socket:
    fd = os.dup(original.fd)
    try:
        # Without SOCK_NONBLOCK, Python may change the blocking mode of Mooncake's socket.
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
    except OSError:  # The descriptor has been reused for something else.
        os.close(fd)
        raise


def _is_mooncake_listener(candidate: socket.socket) -> bool:
    if not _is_tcp(candidate) or not candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        return False
    return _is_mooncake_port(candidate.getsockname()[1])


def _is_tcp(candidate: socket.socket) -> bool:
    return candidate.family in (socket.AF_INET, socket.AF_INET6)


def _is_mooncake_port(port: int) -> bool:
    """Tell Mooncake's sockets by their ports, since other threads open sockets too."""
    first_port = int(os.getenv("MC_MIN_RPC_PORT", "15000"))
    last_port = int(os.getenv("MC_MAX_RPC_PORT", "17000"))
    return first_port <= port <= last_port

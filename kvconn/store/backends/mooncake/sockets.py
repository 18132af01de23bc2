"""The networking that Mooncake's client lacks: probing a server, and listening on loopback only."""

import logging
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.errors import Cause, StoreError, cause_of
from kvconn.net import sockets

log = logging.getLogger(__name__)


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
        raise StoreError(f"{server_name} is unreachable ({error})", cause=cause_of(error)) from None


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


def keep_on_loopback(new_sockets: Iterable[OpenSocket]) -> None:
    """Bind the listeners that a client's setup has opened to the loopback device.

    Mooncake listens on all interfaces whatever address it is given, and lets anyone read and write.
    """
    restricted = False
    for new in new_sockets:
        # Without SOCK_NONBLOCK, Python may change the blocking mode of Mooncake's socket.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with suppress(OSError, ValueError), socket.socket(type=kind, fileno=os.dup(new.fd)) as copy:
            if _is_mooncake_listener(copy):
                copy.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                restricted = True
    if not restricted:
        log.warning("kvconn: Mooncake listens on all interfaces, and asks for no password")


def _is_mooncake_listener(candidate: socket.socket) -> bool:
    """Tell Mooncake's listeners by their ports, since other threads open sockets too."""
    if candidate.family not in (socket.AF_INET, socket.AF_INET6):
        return False
    if not candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        return False
    first_port = int(os.getenv("MC_MIN_RPC_PORT", "15000"))
    last_port = int(os.getenv("MC_MAX_RPC_PORT", "17000"))
    return first_port <= candidate.getsockname()[1] <= last_port

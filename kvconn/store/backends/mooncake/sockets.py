"""What Mooncake's client cannot do: probe a server, keep to loopback, and list the keys."""

import http.client
import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from kvconn.config.options import Options
from kvconn.errors import StoreError
from kvconn.net import sockets
from kvconn.store.backends.base import key_of

log = logging.getLogger(__name__)


def probe(server: str, host: str, port: int, timeout: float) -> str:
    """Raise unless the server runs. Gives the address at this end."""
    try:
        with socket.create_connection((host, port), timeout) as connection:
            ip = connection.getsockname()[0]
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)  # a frozen server is still connected to, but never hangs up
            return ip
    except TimeoutError:
        raise StoreError(f"{server} does not answer") from None
    except ConnectionRefusedError:
        raise StoreError(f"{server} refuses connections; start it") from None
    except (OSError, UnicodeError) as error:
        raise StoreError(f"{server} is out of reach ({error})") from None


def own_ip(options: Options) -> str:
    try:
        with sockets.listen(replace(options, ports=None))[0] as server:
            return server.getsockname()[0]
    except ValueError as error:
        raise StoreError(str(error)) from None


def open_sockets() -> set[tuple[int, str]]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
                found.add((int(fd), target))
    return found


def keep_on_loopback(new_sockets: list[int]) -> None:
    """Mooncake listens on all interfaces, whatever it is told, and lets anyone read and write."""
    first, last = os.getenv("MC_MIN_RPC_PORT", "15000"), os.getenv("MC_MAX_RPC_PORT", "17000")
    kept = False
    for fd in new_sockets:
        # Without SOCK_NONBLOCK, Python may change the mode of a socket that is not its own.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with suppress(OSError, ValueError), socket.socket(type=kind, fileno=os.dup(fd)) as found:
            if (
                found.family in (socket.AF_INET, socket.AF_INET6)
                and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                and int(first) <= found.getsockname()[1] <= int(last)
            ):
                found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                kept = True
    if not kept:
        log.warning("kvconn: Mooncake listens on all interfaces, and asks for no password")


def listing(host: str, port: int, timeout: float) -> Iterator[tuple[bytes, int]]:
    with closing(http.client.HTTPConnection(host, port, timeout)) as server:

        def fetch(path: str) -> str:
            server.request("GET", path)
            if (reply := server.getresponse()).status != 200:
                raise http.client.HTTPException(reply.status)
            return reply.read().decode(errors="replace")

        keys = {name: key for name in fetch("/get_all_keys").split("\n") if (key := key_of(name))}
        names = list(keys)
        for start in range(0, len(names), 50):
            reply = fetch("/batch_query_keys?keys=" + ",".join(names[start : start + 50]))
            for name, entry in json.loads(reply)["data"].items():
                if copies := entry.get("values"):  # none while it is written, or once it is gone
                    yield keys[name], copies[0]["size_"]

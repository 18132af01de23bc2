"""Where an engine listens, and how peers dial it."""

import errno
import socket
from contextlib import ExitStack

from kvconn.options import Options

LOOPBACK = "127.0.0.1"
BACKLOG = 1024


def listen(options: Options) -> tuple[socket.socket, str]:
    """A listening socket on the first free port allowed, and its address as `ip:port`."""
    family, ip = _resolve(options.host or LOOPBACK)
    ports = options.ports or range(1)
    for port in ports:
        try:
            server = socket.create_server((ip, port), family=family, backlog=BACKLOG)
        except OSError as error:
            if error.errno == errno.EADDRNOTAVAIL:
                raise ValueError(
                    f"kvconn option host={options.host!r}: this machine has no address {ip}. "
                    "Give the one at which other hosts reach it."
                ) from None
            if error.errno != errno.EADDRINUSE or not port:
                raise ValueError(f"kvconn cannot listen on {ip}, port {port}: {error}") from None
        else:
            name = f"[{ip}]" if family == socket.AF_INET6 else ip
            return server, f"{name}:{server.getsockname()[1]}"
    raise ValueError(
        f"kvconn option ports={ports[0]}-{ports[-1]}: too many of these are in use on {ip}. "
        "A prefiller needs one free port for each rank, and one more."
    )


def check(options: Options, count: int) -> None:
    """Raise now what `count` calls of `listen` would raise later."""
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(listen(options)[0])


def dial(address: str, timeout: float) -> socket.socket:
    ip, _, port = address.rpartition(":")
    return socket.create_connection((ip.strip("[]"), int(port)), timeout)


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """A name is looked up once, here, so that no decoder ever waits for DNS."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"kvconn option host={host!r} does not resolve ({error}). Give an IP address."
        ) from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if address[0] in ("0.0.0.0", "::"):
        raise ValueError(
            f"kvconn option host={host!r} cannot be dialled. "
            "Give the address at which other hosts reach this one."
        )
    return family, str(address[0])

"""Where an engine listens, and how peers dial it."""

import errno
import ipaddress
import logging
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from kvconn.config.options import Options

log = logging.getLogger(__name__)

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
                    "Give the one at which other hosts reach it, or a subnet such as 10.0.0.0/24."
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


def check_prefiller(options: Options) -> None:
    """For the least that one needs: a port for leases, and one for a rank unless only on shm."""
    check(options, 1 if options.backend == "shm" else 2)


def dial(address: str, timeout: float) -> socket.socket:
    ip, _, port = address.rpartition(":")
    return socket.create_connection((ip.strip("[]"), int(port)), timeout)


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """A name is looked up once, here, so that no decoder ever waits for DNS."""
    if "/" in host:
        return _within(host)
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
    if str(address[0]).startswith("127.") and host not in ("localhost", address[0]):
        log.warning("kvconn: host %r is %s, which no other host can reach", host, address[0])
    return family, str(address[0])


def _within(subnet: str) -> tuple[socket.AddressFamily, str]:
    """This machine's address in `subnet`. Connecting a UDP socket finds it and sends nothing."""
    addresses = ipaddress.ip_network(subnet)
    family = socket.AF_INET6 if addresses.version == 6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((str(next(iter(addresses.hosts()))), 9))
        if ipaddress.ip_address(ip := probe.getsockname()[0]) in addresses:
            return family, ip
    raise ValueError(f"kvconn option host={subnet!r}: this machine has no address in that subnet")


def machine_id() -> str:
    """The same in all of a machine's containers."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""

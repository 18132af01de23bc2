"""Plain sockets: where the options let an engine listen, and how a peer connects to it."""

import errno
import ipaddress
import logging
import resource
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from kvconn.config.options import Options
from kvconn.config.urls import join_host_port

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
BACKLOG = 1024

_ANY_PORT = 0  # The system then picks a free one.
_DISCARD_PORT = 9
_WILDCARD_ADDRESSES = ("0.0.0.0", "::")
_ABSTRACT = "\0"  # A Unix socket whose name begins so has no file, and ends with its process.


def listen(options: Options) -> tuple[socket.socket, str]:
    """Listen on the first free port that the options allow. Return the socket and its "ip:port".

    This raises ValueError, with the fix, if the options do not suit this machine.
    """
    family, ip = _resolve(options.host or LOOPBACK)
    ports = options.ports or [_ANY_PORT]
    for port in ports:
        try:
            server = socket.create_server((ip, port), family=family, backlog=BACKLOG)
        except OSError as error:
            if error.errno == errno.EADDRINUSE and port != _ANY_PORT:
                continue
            if error.errno == errno.EADDRNOTAVAIL:
                raise ValueError(
                    f"kvconn option host={options.host!r}: this machine has no address {ip}. "
                    "Give the one at which other hosts reach it, or a subnet such as 10.0.0.0/24."
                ) from None
            raise ValueError(f"kvconn cannot listen on {ip}, port {port}: {error}") from None
        return server, join_host_port(ip, server.getsockname()[1])
    raise ValueError(
        f"kvconn option ports={ports[0]}-{ports[-1]}: too many of these are in use on {ip}. "
        "A prefiller needs one free port for each rank, and one more."
    )


def check(options: Options, count: int) -> None:
    """Raise now what `count` calls of `listen` would raise later."""
    with ExitStack() as stack:
        for _ in range(count):
            server, _ = listen(options)
            stack.enter_context(server)


def check_prefiller(options: Options) -> None:
    """Check the fewest ports that a prefiller needs: one for leases, and one for a rank.

    A rank that serves only shm listens on a Unix socket, and needs no port.
    """
    rank_ports = 0 if options.backend == "shm" else 1
    check(options, 1 + rank_ports)


def dial(address: str, timeout: float) -> socket.socket:
    """Connect to an "ip:port" that `listen` returned."""
    ip, _, port = address.rpartition(":")
    return socket.create_connection((ip.strip("[]"), int(port)), timeout)


def listen_unix(name: str) -> socket.socket:
    """Listen on an abstract Unix socket, which only this network namespace can reach."""
    server = socket.socket(socket.AF_UNIX)
    server.bind(_ABSTRACT + name)
    server.listen(BACKLOG)
    return server


def dial_unix(name: str, timeout: float) -> socket.socket:
    with ExitStack() as on_failure:
        client = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        # With Python's timeout, a listener whose backlog is full would refuse at once.
        client.setblocking(True)
        set_kernel_timeout(client, timeout)
        try:
            client.connect(_ABSTRACT + name)
        except BlockingIOError:
            raise TimeoutError from None
        on_failure.pop_all()
    return client


def set_kernel_timeout(connection: socket.socket, seconds: float) -> None:
    """Make each blocking call on a socket return, or raise BlockingIOError, after `seconds`."""
    interval = struct.pack("ll", *divmod(int(seconds * 1e6), 1_000_000))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)


def descriptor_limit() -> int:
    """Return this process's `ulimit -n`."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def machine_id() -> str:
    """Return the kernel's boot id, which all of a machine's containers share, or else ""."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """Turn the option `host` into an IP address, so that no decoder ever waits for DNS."""
    if "/" in host:
        return _own_address_in(host)
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"kvconn option host={host!r} does not resolve ({error}). Give an IP address."
        ) from None
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    family, _, _, _, socket_address = (ipv4 or found)[0]
    ip = str(socket_address[0])
    if ip in _WILDCARD_ADDRESSES:
        raise ValueError(
            f"kvconn option host={host!r} cannot be dialled. "
            "Give the address at which other hosts reach this one."
        )
    # Debian maps a machine's own name to 127.0.1.1, which is seldom what the operator meant.
    if ip.startswith("127.") and host not in ("localhost", ip):
        log.warning("kvconn: host %r is %s, which no other host can reach", host, ip)
    return family, ip


def _own_address_in(subnet: str) -> tuple[socket.AddressFamily, str]:
    network = ipaddress.ip_network(subnet)
    family = socket.AF_INET6 if network.version == 6 else socket.AF_INET
    first_host = next(iter(network.hosts()))
    # Connecting a UDP socket sends nothing, but makes the kernel choose a source address.
    with socket.socket(family, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((str(first_host), _DISCARD_PORT))
        ip = probe.getsockname()[0]
        if ipaddress.ip_address(ip) in network:
            return family, ip
    raise ValueError(f"kvconn option host={subnet!r}: this machine has no address in that subnet")

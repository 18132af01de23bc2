"""Which networks UCX may use, and finding out whether it has fallen back to TCP.

UCX's TCP transport listens on every interface unless it is told otherwise, and authenticates
nobody. So it is off wherever RDMA can be used. Elsewhere UCX needs it to set up connections, and it
is kept to the interface and the ports that the options allow.
"""

import ctypes
import fcntl
import ipaddress
import os
import re
import socket
import struct
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvconn.config.options import Options
from kvconn.handoff.transports.base import Unusable
from kvconn.net import sockets
from kvconn.rank import Rank

_ALLOW_READS_OVER_TCP = {"UCX_PROTOS", "UCX_RMA_PPLN_ENABLE"}
_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")  # An interface's name and its IPv4 address.
_TCP_INFO = struct.Struct("128xQ")  # The kernel's `struct tcp_info`, up to `tcpi_bytes_received`.


class Network(NamedTuple):
    """How a rank's agents reach their peers."""

    uses_rdma: bool
    ucx_settings: dict[str, str]  # NIXL allows no comma in a value.


def choose_network(rank: Rank, has_rdma: bool) -> Network:
    """Use RDMA only if the option `host` lets other hosts reach the rank."""
    options = rank.options
    uses_rdma = has_rdma and bool(options.host)
    # Where no hardware can do a read, as over TCP, UCX has the prefiller send the bytes. That is
    # slow, and UCX 1.23 aborts the prefiller's process if the decoder goes away meanwhile.
    settings = {"PROTOS": "^get/am/bcopy"}
    if rank.cache.device == "cuda":
        settings["CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"  # By default it is on only with NVLink.
    if uses_rdma:
        settings["TLS"] = "^tcp"
    else:
        settings["NET_DEVICES"] = _interface_with(_own_address(options))
    if not uses_rdma or environment_allows_tcp():
        settings["TCP_CONN_NB"] = "y"  # A connect that gets no answer would block for minutes.
        if options.ports:
            settings["TCP_PORT_RANGE"] = f"{options.ports[0]}-{options.ports[-1]}"
    return Network(uses_rdma, settings)


def environment_allows_tcp() -> bool:
    """Return whether UCX_TLS, which overrides kvconn's settings, turns UCX's TCP on."""
    value = os.environ.get("UCX_TLS", "")
    names = set(re.findall(r"\w+", value.lower()))
    if value.startswith("^"):  # The list then names what is forbidden.
        return "tcp" not in names
    return bool(names & {"tcp", "all"})


def tcp_bytes_received() -> dict[int, int]:
    """Return how many bytes each TCP socket of this process has received, if it may be UCX's.

    UCX's sockets are non-blocking, unlike those of the transport tcp. A store's may be too, so none
    is counted unless the environment lets UCX read over TCP.
    """
    if not _ALLOW_READS_OVER_TCP & os.environ.keys():
        return {}
    getsockopt = ctypes.PyDLL(None).getsockopt  # Python's own needs to own the descriptor.
    info = ctypes.create_string_buffer(_TCP_INFO.size)
    received = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        size = ctypes.c_uint(_TCP_INFO.size)
        is_tcp = getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)) == 0
        with suppress(OSError):  # Another thread may have closed it.
            if is_tcp and not os.get_blocking(fd):
                (received[fd],) = _TCP_INFO.unpack(info.raw)
    return received


def _own_address(options: Options) -> str:
    server, _ = sockets.listen(replace(options, ports=None))
    with server:
        return str(server.getsockname()[0])


def _interface_with(ip: str) -> str:
    """Return the name of the interface that has an address of this machine."""
    address = ipaddress.ip_address(ip)
    if address.is_loopback:
        return "lo"
    if address.version == 6:
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            if bytes.fromhex(digits) == address.packed:
                return name
    for _, name in socket.if_nameindex():
        with socket.socket() as probe, suppress(OSError):  # An interface may have no address.
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, _IFREQ.pack(name.encode(), b""))
            _, packed = _IFREQ.unpack(reply)
            if packed == address.packed:
                return name
    raise Unusable(f"UCX listens only on an interface's first address, and {ip} is not one")

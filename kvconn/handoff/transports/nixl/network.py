"""Which networks UCX may use, and finding out whether it has fallen back to TCP.

UCX's TCP transport listens on every interface unless it is told otherwise, and authenticates
nobody. It is also far slower than kvconn's own. So it is off wherever RDMA can be used, and is
otherwise kept to the interface and the ports that the options allow.
"""

import ctypes
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvconn.handoff.transports.base import Unusable
from kvconn.net import sockets
from kvconn.rank import Rank

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")  # An interface's name and its IPv4 address.
_TCP_INFO = struct.Struct("128xQ")  # The kernel's `struct tcp_info`, up to `tcpi_bytes_received`.


def ucx_settings(rank: Rank, has_rdma: bool) -> dict[str, str]:
    """Return UCX's settings for a rank's agents. NIXL allows no comma in a value."""
    options = rank.options
    settings = {}
    if rank.cache.device == "cuda":
        # By default UCX reads through CUDA IPC only over NVLink, and else uses TCP.
        settings["CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
    if has_rdma and options.host:
        return settings | {"TLS": "^tcp"}
    server, _ = sockets.listen(replace(options, ports=None))
    with server:
        settings["NET_DEVICES"] = _interface_with(server.getsockname()[0])
    settings["TCP_CONN_NB"] = "y"  # A connect that gets no answer would block for minutes.
    if options.ports:
        settings["TCP_PORT_RANGE"] = f"{options.ports[0]}-{options.ports[-1]}"
    return settings


def open_descriptors() -> set[int]:
    return {int(name) for name in os.listdir("/proc/self/fd")}


def tcp_bytes_received(descriptors: Iterable[int]) -> dict[int, int]:
    """Return how many bytes each has received, for those descriptors that are TCP sockets."""
    getsockopt = ctypes.PyDLL(None).getsockopt  # Python's own needs to own the descriptor.
    info = ctypes.create_string_buffer(_TCP_INFO.size)
    received = {}
    for fd in descriptors:
        size = ctypes.c_uint(_TCP_INFO.size)
        if getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)) == 0:
            (received[fd],) = _TCP_INFO.unpack(info.raw)
    return received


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

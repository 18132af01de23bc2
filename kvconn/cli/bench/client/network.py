"""A network namespace of the benchmark's own, and a slow link for KV on its loopback interface."""

import ctypes
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from kvconn.cli.bench.baselines import serve_plain_sockets, time_plain_sockets
from kvconn.cli.bench.client.settings import Link
from kvconn.cli.vllm_process import free_port
from kvconn.executor import Executor
from kvconn.net.sockets import LOOPBACK

# After an idle spell, a link carries at once what it would carry in this time.
BURST_SECONDS = 0.0004
MIN_BURST_BYTES = 128 << 10  # A burst must hold a packet, and loopback's have 64 KiB.

PREFILLER_PORTS = 8
PLAIN_SOCKETS = 8
PLAIN_SECONDS = 0.1
MAX_PLAIN_BYTES = 512 << 20
PLAIN_RUNS = 3

_CLONE_NEWNET = 0x40000000  # From <linux/sched.h>.
_TRIAL_LINK = Link("tcp", 100)  # Using it shows at once whether the kernel can shape in some way.


class Network:
    """The loopback interface, unchanged. Only the benchmark's main thread uses it.

    The prefiller sends KV from `kv_port`, and plain sockets send from a port that is treated alike.
    """

    shapes = "nothing"

    def __init__(self) -> None:
        self.kv_port = free_port()
        self._plain_port = free_port()
        # A prefiller's rank listens on the first port of its option `ports`.
        self.prefiller_ports = f"{self.kv_port}-{self.kv_port + PREFILLER_PORTS - 1}"

    def use(self, link: Link) -> None:
        """Give the KV this link's rate."""

    def shaped_bytes(self) -> int:
        """Return a counter of the bytes that have crossed a link with a rate."""
        return 0

    def measure(self, link: Link) -> float:
        """Return the Gbit/s at which plain sockets cross `link`, which must be in use."""
        size = int(min(MAX_PLAIN_BYTES, _bytes_per_second(link) * PLAIN_SECONDS))
        server = socket.create_server((LOOPBACK, self._plain_port))
        with closing(Executor("kvconn-bench")) as executor:
            sender = executor.submit(serve_plain_sockets, server, PLAIN_SOCKETS, size)
            seconds = time_plain_sockets(self._plain_port, PLAIN_SOCKETS, size, PLAIN_RUNS)
            sender.result()
        return size * 8 / seconds / 1e9


class _Shaped(Network):
    """A network that tc slows down. Making one raises if the kernel lacks what it needs."""

    def __init__(self) -> None:
        super().__init__()
        self.use(_TRIAL_LINK)

    def use(self, link: Link) -> None:
        _run("tc qdisc del dev lo root", check=False)
        if link.is_shaped:
            self._slow_down(link, _burst_bytes(link))

    def _slow_down(self, link: Link, burst: int) -> None:
        raise NotImplementedError


class ShapedPorts(_Shaped):
    """Slows down only the packets from the two ports. All others pass its queue by."""

    shapes = "only the KV"

    def _slow_down(self, link: Link, burst: int) -> None:
        _run("tc qdisc add dev lo root handle 1: htb")
        _run(
            f"tc class add dev lo parent 1: classid 1:1 htb rate {link.gbit}gbit "
            f"burst {burst} cburst {burst} quantum {MIN_BURST_BYTES}"
        )
        for port in self.kv_port, self._plain_port:
            match = f"match ip sport {port} 0xffff"
            _run(f"tc filter add dev lo parent 1: protocol ip u32 {match} flowid 1:1")

    def shaped_bytes(self) -> int:
        return _bytes_sent("class")


class ShapedLoopback(_Shaped):
    """Slows down all packets, for a kernel without htb or u32. HTTP then queues behind the KV."""

    shapes = "all of loopback"

    def _slow_down(self, link: Link, burst: int) -> None:
        _run(f"tc qdisc add dev lo root tbf rate {link.gbit}gbit burst {burst} latency 50ms")

    def shaped_bytes(self) -> int:
        return _bytes_sent("qdisc")


@contextmanager
def shaped_network(otherwise: str = "measure no slow link") -> Iterator[Network]:
    """Move this thread to a new namespace, which its new threads and processes then share.

    If it cannot, it raises ValueError, which advises the user to fix that or to do `otherwise`.
    """
    if not (shutil.which("ip") and shutil.which("tc")):
        raise ValueError(f"a slow link needs ip and tc; install iproute2, or {otherwise}")
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as previous:
        if libc.unshare(_CLONE_NEWNET):
            raise ValueError(
                f"cannot make a network namespace ({os.strerror(ctypes.get_errno())}); "
                f"run as root or under `unshare --map-root-user`, or {otherwise}"
            )
        try:
            _run("ip link set lo up")
            yield _best_shaping()
        finally:
            libc.setns(previous.fileno(), _CLONE_NEWNET)


def _best_shaping() -> Network:
    try:
        return ShapedPorts()
    except ValueError:
        return ShapedLoopback()


def _bytes_per_second(link: Link) -> float:
    return link.gbit * 1e9 / 8


def _burst_bytes(link: Link) -> int:
    return max(MIN_BURST_BYTES, int(_bytes_per_second(link) * BURST_SECONDS))


def _bytes_sent(kind: str) -> int:
    sent = re.search(r"Sent (\d+) bytes", _run(f"tc -s {kind} show dev lo"))
    return int(sent[1]) if sent else 0


def _run(command: str, check: bool = True) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if check and done.returncode:
        raise ValueError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout

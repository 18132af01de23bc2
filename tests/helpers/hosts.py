"""Two network namespaces joined by a virtual cable, which kvconn takes for two hosts."""

import ctypes
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

# These are constants of Linux's headers.
ETH_P_ALL = 3
SO_RCVBUFFORCE = 33


def ip(*args):
    """Run a command of iproute2."""
    subprocess.run(["ip", *args], check=True, capture_output=True)


def _enter(namespace):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")


class Host:
    """One network namespace. Its end of the cable is the interface "cable"."""

    def __init__(self, number):
        self.name = f"kvconn-test-{os.getpid()}-{number}"
        self.address = f"10.77.0.{number}"

    def cable(self, state):
        """Plug the cable in with "up", or pull it out with "down"."""
        ip("-n", self.name, "link", "set", "cable", state)

    @contextmanager
    def capturing(self):
        """Yield a bytearray that, after the block, has every packet that crossed the cable."""
        captured = bytearray()
        with self.entered():
            tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        with tap:
            tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20)
            tap.bind(("cable", ETH_P_ALL))
            yield captured
            with suppress(BlockingIOError):
                while True:
                    captured += tap.recv(1 << 17, socket.MSG_DONTWAIT)

    @contextmanager
    def entered(self):
        """Put the sockets and processes that this thread makes meanwhile on this host."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as here:
            _enter(here)
            try:
                yield
            finally:
                _enter(home)


@contextmanager
def two_hosts():
    """Yield two connected hosts, or skip the test if this user cannot make them."""
    first = Host(1)
    second = Host(2)
    hosts = (first, second)
    with ExitStack() as stack:
        try:
            for host in hosts:
                ip("netns", "add", host.name)
                stack.callback(ip, "netns", "delete", host.name)
            add_cable = f"link add cable type veth peer name cable netns {second.name}"
            ip("-n", first.name, *add_cable.split())
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and permission to make network namespaces")
        for host in hosts:
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "cable")
            ip("-n", host.name, "link", "set", "lo", "up")
            host.cable("up")
        yield hosts

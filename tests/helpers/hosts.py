"""Two network namespaces joined by a cable: to kvconn, two hosts."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest


def ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")


class Host:
    def __init__(self, number):
        self.name, self.address = f"kvconn-test-{os.getpid()}-{number}", f"10.77.0.{number}"

    def cable(self, state):
        ip("-n", self.name, "link", "set", "cable", state)

    @contextmanager
    def entered(self):
        """Sockets and processes that this thread makes meanwhile are on this host."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as here:
            _enter(here)
            try:
                yield
            finally:
                _enter(home)


@contextmanager
def two_hosts():
    a, b = hosts = Host(1), Host(2)
    with ExitStack() as stack:
        try:
            for host in hosts:
                ip("netns", "add", host.name)
                stack.callback(ip, "netns", "delete", host.name)
            ip("-n", a.name, *f"link add cable type veth peer name cable netns {b.name}".split())
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and leave to make network namespaces")
        for host in hosts:
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "cable")
            ip("-n", host.name, "link", "set", "lo", "up")
            host.cable("up")
        yield hosts

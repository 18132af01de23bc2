"""Checks of shared memory, the secret and the addresses."""

import ipaddress
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from kvconn.cli.doctor.findings import FAIL, OK, WARN, Finding, failure
from kvconn.cli.doctor.settings import Settings
from kvconn.config import secret
from kvconn.copy import memory
from kvconn.net import sockets

HOST_FIX = "Set host to the address at which other hosts reach this one."


def check_memory(settings: Settings) -> Iterator[Finding]:
    size = settings.options.ring_size
    text = f"{size / 2**20:g} MiB of anonymous shared memory"
    try:
        with ExitStack() as stack:
            memory.create_shared_memory("kvconn-doctor", size, stack)
    except OSError as error:
        fix = 'Lower ring_size, let the container call memfd_create, or set "backend":"tcp".'
        level = FAIL if settings.options.backend in ("auto", "shm") else WARN
        yield Finding("memory", level, f"cannot take {text}: {error.strerror}", fix)
    else:
        yield Finding("memory", OK, f"{text} for a ring; the size of /dev/shm does not limit it")


def check_secret(settings: Settings) -> Iterator[Finding]:
    path = settings.options.secret_file
    try:
        secret.load_secret(path)
    except ValueError as error:
        yield failure("secret", error, "")
        return
    if path is None and secret.VARIABLE in os.environ:
        yield Finding("secret", OK, f"from {secret.VARIABLE}")
    elif (path := path or secret.default_path()).stat().st_mode & 0o006:
        text = f"{path} is open to other users, who could then read the KV cache"
        yield Finding("secret", WARN, text, f"Run: chmod o-rw {shlex.quote(str(path))}")
    else:
        yield Finding("secret", OK, f"from {path}")


def check_network(settings: Settings) -> Iterator[Finding]:
    options = settings.options
    try:
        server, place = sockets.listen(replace(options, ports=None))
    except ValueError as error:
        yield failure("network", error, HOST_FIX)
        return
    server.close()
    ip = ip_of(place)
    if not is_loopback(ip):
        yield Finding("network", OK, f"a prefiller listens on {ip}")
    elif options.host in (None, "localhost", ip):
        yield Finding("network", OK, f"a prefiller listens on {ip}, for this host alone")
    else:
        text = f"{options.host} is {ip} here, which no other host can reach"
        yield Finding("network", WARN, text, HOST_FIX)
    try:
        sockets.check_prefiller(options)
    except ValueError as error:
        found = failure("network", error, "Choose other ports.")
        yield found._replace(level=WARN)  # a running engine may be what holds them


def ip_of(place: str) -> str:
    return place.rpartition(":")[0].strip("[]")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

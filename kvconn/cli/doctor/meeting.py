"""What two doctors say to each other, on a link where both have proved to hold the secret."""

import os
from importlib import metadata
from typing import NamedTuple

from kvconn.net import wire
from kvconn.net.connection import Connection

NAME = "kvconn-doctor"  # in place of a listener's own address, which a user could not type
VERSION_BYTES = 64


class Versions(NamedTuple):
    wire: int
    package: str


@wire.message("Welcome")
class Welcome(NamedTuple):
    network: str
    places: tuple[str, ...]  # every `ip:port` that must be within reach
    digest: bytes


@wire.message("WantTicket")
class WantTicket(NamedTuple):
    pass


@wire.message("Offer")
class Offer(NamedTuple):
    ticket: str


def own_versions() -> Versions:
    try:
        return Versions(wire.VERSION, metadata.version("kvconn"))
    except metadata.PackageNotFoundError:
        return Versions(wire.VERSION, "unknown")


def swap_versions(link: Connection, ours: Versions) -> Versions:
    """In plain bytes that never change, since messages differ from one wire version to the next."""
    link.write((bytes([ours.wire]) + ours.package.encode()).ljust(VERSION_BYTES)[:VERSION_BYTES])
    theirs = bytearray(VERSION_BYTES)
    link.read_into(theirs)
    package = "".join(filter(str.isprintable, theirs[1:].decode(errors="replace")))
    return Versions(theirs[0], package.strip())


def own_network() -> str:
    """Equal for two processes that share a loopback interface."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.stat('/proc/thread-self/ns/net').st_ino}"

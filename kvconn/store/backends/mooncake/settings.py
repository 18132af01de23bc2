"""Checking the URL's settings, and loading Mooncake with its own."""

import math
import os
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

MIN_SIZE = 16 << 20
STALL_SECONDS = 5  # see BATCH
METRICS_PORT = 9003
PEER_TO_PEER = "P2PHANDSHAKE"


def check_settings(settings: dict[str, str], size: int) -> None:
    """Mooncake would give no reason, and aborts the process over an unknown kind of metadata."""
    if 0 < size < MIN_SIZE:
        raise ValueError("kvconn option store_size: Mooncake needs 16MiB or more, or 0")
    if settings.get("protocol", "tcp") not in ("tcp", "rdma", "efa"):
        raise ValueError("kvconn option store: protocol is tcp, rdma or efa")
    if settings.get("metadata", PEER_TO_PEER) != PEER_TO_PEER:
        server_of(settings["metadata"])
    port = settings.get("metrics_port", str(METRICS_PORT))
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError("kvconn option store: metrics_port is a number from 1 to 65535")


def server_of(metadata: str) -> tuple[str, int]:
    with suppress(ValueError):
        url = urlsplit(metadata)
        if metadata.startswith(("http://", "etcd://")) and url.hostname and url.port:
            return url.hostname, url.port
    raise ValueError(
        f"kvconn option store: metadata is {PEER_TO_PEER}, http://host:port/metadata "
        "or etcd://host:port"
    )


def load_client(timeout: float, *, ipv6: bool) -> Any:
    """Mooncake takes these only from the environment, where the user's own values stand."""
    milliseconds, stall = math.ceil(timeout) * 1000, min(math.ceil(timeout), STALL_SECONDS)
    for name, value in {
        "MC_LOG_LEVEL": "ERROR",
        "MC_STORE_CLIENT_SETUP_RETRIES": 1,
        "MC_RPC_TIMEOUT_MS": milliseconds,
        "MC_RPC_CONNECT_TIMEOUT_MS": milliseconds,
        "MC_TCP_STATUS_TIMEOUT_SEC": stall,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": stall,
    }.items():
        os.environ.setdefault(name, str(value))
    if ipv6:
        os.environ.setdefault("MC_USE_IPV6", "1")  # read once, on import
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        raise ImportError(
            f"Mooncake does not load ({error}). It needs the system's libibverbs, libnuma and "
            "libcurl: apt-get install libibverbs1 libnuma1 libcurl4"
        ) from None
    return MooncakeDistributedStore

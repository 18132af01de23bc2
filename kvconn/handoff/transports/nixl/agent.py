"""The NIXL library, with its back end UCX.

This uses NIXL's bindings directly. The Python class that wraps them sets the progress thread's
delay to zero, which makes that thread spin on a core for as long as the process lives.
"""

import functools
import importlib
import importlib.metadata
import logging.config
import os
import re
import secrets
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from kvconn.errors import Cause, TransferError
from kvconn.handoff.transports.base import Unusable
from kvconn.handoff.transports.nixl.messages import Region
from kvconn.rank import Rank
from kvconn.signals import keeping_handlers

# An older one may ignore the settings that keep UCX off other networks. pyproject.toml repeats it.
MIN_VERSION = "1.5.2"
_INSTALL = "install kvconn with the extra [nixl]"

# Traffic wakes the progress thread. It also wakes this often, since UCX can miss an event.
PROGRESS_MICROSECONDS = 100_000

# UCX takes SIGHUP for its debugging, so an engine would outlive its terminal. It can take the
# others to print a backtrace.
_SIGNALS = (signal.SIGHUP, signal.SIGILL, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV)


class NixlError(TransferError):
    """A call of NIXL failed. Its own log, on standard error, has the details."""

    def __init__(self, message: str) -> None:
        super().__init__(message, cause=Cause.CONNECTION)


@functools.cache
def load() -> Any:
    """Import NIXL's bindings, or raise Unusable."""
    _check_version()
    # UCX reads this once, as it is loaded. vLLM sets the same value against a leak in UCX, and
    # would be too late if its own use of NIXL began after kvconn's.
    os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")
    try:
        with keeping_handlers(*_SIGNALS), _keeping_logging():
            return importlib.import_module("nixl._bindings")
    except Exception as error:  # A broken NIXL must not stop an engine that can do without it.
        raise Unusable(f"NIXL cannot be imported ({error}); {_INSTALL}") from None


def _check_version() -> None:
    """Refuse an older NIXL, such as an engine's image may come with."""
    try:
        version = importlib.metadata.version("nixl")
    except importlib.metadata.PackageNotFoundError:
        return  # It is missing, or was built from source. Importing it will tell.
    if _numbers_in(version) < _numbers_in(MIN_VERSION):
        raise Unusable(f"NIXL {version} is older than {MIN_VERSION}; {_INSTALL}")


def _numbers_in(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", version)]


class Agent:
    """A NIXL agent of kvconn's own, which shares nothing with any other in the process.

    Any thread may use it. No call waits for a peer, and each raises NixlError if it fails.

    Only an agent that `serves` has a progress thread, which sets up connections and answers reads
    that the hardware cannot. One that reads advances only within `has_ended`, so all of its CUDA
    calls are made in kvconn's device context, where they cannot disturb a graph capture.
    """

    def __init__(self, rank: Rank, settings: Mapping[str, str], serves: bool) -> None:
        self._nixl = load()
        self._rank = rank
        self._lock = threading.Lock()
        # These apply to this agent alone, and UCX's environment variables override them.
        ucx_config = ",".join(f"{key}={value}" for key, value in settings.items())
        self._agent: Any = None
        try:
            with self._calling("start UCX"), keeping_handlers(*_SIGNALS):
                name = f"kvconn-{secrets.token_hex(16)}"
                self._agent = self._nixl.nixlAgent(name, self._config(serves))
                self._agent.createBackend("UCX", {"engine_config": ucx_config})
        except BaseException:
            self.close()
            raise

    def register(self, region: Region) -> None:
        """Register memory until `close`."""
        descriptor = (region.address, region.size, region.gpu or 0, "")
        with self._calling("register its staging memory"):
            descriptors = self._nixl.nixlRegDList(self._memory_type(region), [descriptor])
            self._agent.registerMem(descriptors, [])

    def metadata(self) -> bytes:
        """Return what another agent needs in order to read the registered memory."""
        with self._calling("describe its staging memory"):
            return bytes(self._agent.getLocalMD())

    def add_peer(self, metadata: bytes) -> bytes:
        """Begin to connect to another agent, unless that is done already. Return its name."""
        with self._calling("reach the prefiller"):
            return bytes(self._agent.loadRemoteMD(metadata))

    def remove_peer(self, peer: bytes) -> None:
        with suppress(NixlError), self._calling("disconnect"):  # NIXL drops a failed peer itself.
            self._agent.invalidateRemoteMD(peer)

    def prepare_read(self, peer: bytes, source: Region, dest: Region) -> int:
        """Return the handle of a read that has not begun."""
        with self._calling("read from the prefiller"):
            local = self._descriptors(dest)
            remote = self._descriptors(source)
            return int(
                self._agent.createXferReq(self._nixl.NIXL_READ, local, remote, peer, b"", [])
            )

    def start(self, handle: int) -> None:
        with self._calling("read from the prefiller"):
            self._agent.postXferReq(handle, b"")

    def has_ended(self, handle: int) -> bool:
        """Advance every read, and return whether this one has succeeded. Raise if it has failed."""
        with self._calling("read from the prefiller"):
            return bool(self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS)

    def release(self, handle: int) -> None:
        """Free a handle. This does not cancel its read, whose bytes may still land."""
        with suppress(NixlError), self._calling("free a handle"):
            self._agent.releaseXferReq(handle)

    def close(self) -> None:
        """Destroy the agent, and with it every connection, registration and unfinished read."""
        with self._lock, self._rank.copier.device_context():
            self._agent = None  # NIXL has no call for this, and nothing else refers to the object.

    @contextmanager
    def _calling(self, purpose: str) -> Iterator[None]:
        with self._lock, self._rank.copier.device_context():
            try:
                yield
            except MemoryError:
                raise
            except Exception as error:  # NIXL's exceptions have no narrower base in common.
                raise NixlError(f"NIXL could not {purpose} ({error})") from None

    def _config(self, serves: bool) -> Any:
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = serves
        config.pthrDelay = PROGRESS_MICROSECONDS
        config.useListenThread = False
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        return config

    def _descriptors(self, region: Region) -> Any:
        descriptor = (region.address, region.size, region.gpu or 0)
        return self._nixl.nixlXferDList(self._memory_type(region), [descriptor])

    def _memory_type(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.gpu is None else self._nixl.VRAM_SEG


@contextmanager
def _keeping_logging() -> Iterator[None]:
    """Keep NIXL's import from configuring logging, which would close the engine's log files."""
    configure = logging.config.dictConfig
    raises = logging.raiseExceptions
    logging.config.dictConfig = lambda config: None
    try:
        yield
    finally:
        logging.config.dictConfig = configure
        logging.raiseExceptions = raises

"""Bindings, through ctypes, to the NCCL library that torch has loaded.

Only a non-blocking communicator can be aborted safely, and CuPy's bindings cannot make one.
"""

import ctypes
import functools
from collections import deque
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple

from kvconn.copy import driver
from kvconn.errors import Cause, TransferError

MIN_VERSION = 22700  # In older versions, an abort from another thread is not known to be safe.
# So few thread blocks can run beside the model's kernels, its collectives included.
MAX_BLOCKS = 16

# These are the two ranks of a communicator.
SENDER = 0
RECEIVER = 1

_SUCCESS = 0  # ncclSuccess
_REMOTE_ERROR = 6  # The peer has gone, or the network has failed.
_IN_PROGRESS = 7  # ncclInProgress
_UINT8 = 1  # ncclUint8
_UNSET = -(1 << 31)  # NCCL_CONFIG_UNDEF_INT
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21700


class _NcclUniqueId(ctypes.Structure):
    """ncclUniqueId."""

    _fields_ = (("data", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as of NCCL 2.17. Later versions fill in their further fields themselves."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cluster_size", c_int),
        ("min_blocks", c_int),
        ("max_blocks", c_int),
        ("net_name", c_char_p),
    )


class _MemoryRange(NamedTuple):
    address: int
    size: int


@functools.cache
def load() -> ctypes.CDLL:
    """Return the library. If it is missing or too old, raise ValueError with the fix."""
    try:
        library = ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        raise ValueError(f"NCCL cannot be loaded ({error}); use a CUDA build of torch") from None
    version = c_int()
    library.ncclGetVersion(byref(version))
    if version.value < MIN_VERSION:
        raise ValueError(f"NCCL {version.value} is older than {MIN_VERSION}; upgrade torch")
    library.ncclGetErrorString.restype = c_char_p
    library.ncclGetLastError.restype = c_char_p
    return library


def unique_id() -> bytes:
    """Return a new id, from which both ranks make one communicator."""
    identifier = _NcclUniqueId()
    _check(load().ncclGetUniqueId(byref(identifier)))
    return bytes(identifier)


class Communicator:
    """A non-blocking communicator of two ranks, SENDER and RECEIVER, with a CUDA stream of its own.

    Call it from one thread at a time, inside the copier's `device_context`. Only `abort` blocks.
    NCCL takes one call at a time, so each posted range passes through these states in order:

        State       It is in       It moves on when
        waiting     `_waiting`     NCCL has finished its previous call
        launching   `_launching`   NCCL has put the range's kernel on the stream
        moving      `_events`      the event behind that kernel has passed; see `take_ended`
    """

    def __init__(self, name: bytes, rank: int, max_blocks: int | None = MAX_BLOCKS) -> None:
        """Start to connect. `name` comes from `unique_id`, and `ready` tells when it is done."""
        self._rank = rank
        self._handle = c_void_p()
        self._stream = driver.create_stream()
        self._waiting: deque[_MemoryRange] = deque()
        self._launching = False
        self._events: deque[int] = deque()
        config = _Config(
            size=ctypes.sizeof(_Config),
            magic=_CONFIG_MAGIC,
            version=_CONFIG_VERSION,
            blocking=0,
            cluster_size=_UNSET,
            min_blocks=_UNSET,
            max_blocks=max_blocks or _UNSET,
        )
        identifier = _NcclUniqueId.from_buffer_copy(name)
        # `ready` raises any error, so that the caller always gets a communicator to abort.
        self._status: int = load().ncclCommInitRankConfig(
            byref(self._handle), 2, identifier, rank, byref(config)
        )

    def ready(self) -> bool:
        """Return whether NCCL has finished the last call. Raise any error that it has met."""
        _check(self._status)
        state = c_int()
        _check(load().ncclCommGetAsyncError(self._handle, byref(state)))
        _check(state.value)
        return state.value != _IN_PROGRESS

    def post(self, address: int, size: int) -> None:
        """Send or receive a range of GPU memory, after all that were posted before."""
        self._waiting.append(_MemoryRange(address, size))
        self._advance()

    def take_ended(self) -> bool:
        """Return True once for each posted range that has been moved, in order."""
        self._advance()
        if not self._events or not driver.event_done(self._events[0]):
            return False
        driver.call("cuEventDestroy_v2", self._events.popleft())
        return True

    def abort(self) -> None:
        """Free everything, and return once none of NCCL's kernels can touch a posted range."""
        load().ncclCommAbort(self._handle)
        driver.call("cuStreamSynchronize", self._stream)
        for event in self._events:
            driver.call("cuEventDestroy_v2", event)
        driver.call("cuStreamDestroy_v2", self._stream)

    def _advance(self) -> None:
        while self.ready():
            if self._launching:
                # A non-blocking call returns before its kernel is on the stream. An event that was
                # recorded any sooner could pass before the bytes have moved.
                self._events.append(driver.record_event(self._stream))
                self._launching = False
            if not self._waiting:
                return
            self._launch(self._waiting.popleft())

    def _launch(self, memory: _MemoryRange) -> None:
        if self._rank == SENDER:
            move = load().ncclSend
            peer = RECEIVER
        else:
            move = load().ncclRecv
            peer = SENDER
        address = c_void_p(memory.address)
        count = c_size_t(memory.size)
        self._status = move(address, count, _UINT8, peer, self._handle, c_void_p(self._stream))
        self._launching = True


def _check(status: int) -> None:
    if status in (_SUCCESS, _IN_PROGRESS):
        return
    # NCCL's summary ends with advice in parentheses, such as to run again with NCCL_DEBUG.
    summary, _, _ = load().ncclGetErrorString(status).decode().partition(" (")
    last_error = load().ncclGetLastError(None) or b""
    detail = last_error.decode(errors="replace").strip()
    message = f"NCCL: {summary} ({detail})" if detail else f"NCCL: {summary}"
    raise TransferError(message, cause=Cause.CONNECTION if status == _REMOTE_ERROR else Cause.OTHER)

"""The NCCL that torch has loaded, through ctypes.

Only a non-blocking communicator can be aborted safely, and CuPy's binding cannot make one.
"""

import ctypes
import functools
from collections import deque
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from kvconn.copy import driver
from kvconn.errors import TransferError

MIN_VERSION = 22700  # in older ones, an abort from another thread is not known to be safe
# Few enough thread blocks to run beside the model's kernels, its collectives included.
MAX_BLOCKS = 16

_IN_PROGRESS = 7
_UINT8 = 1
_UNSET = -(1 << 31)


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as of 2.17. Later versions fill in the rest themselves."""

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


@functools.cache
def load() -> Any:
    try:
        library = ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        raise ValueError(f"NCCL cannot be loaded ({error}); use a CUDA build of torch") from None
    version = c_int()
    library.ncclGetVersion(byref(version))
    if version.value < MIN_VERSION:
        raise ValueError(f"NCCL {version.value} is older than {MIN_VERSION}; upgrade torch")
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    return library


def unique_id() -> bytes:
    made = _UniqueId()
    _check(load().ncclGetUniqueId(byref(made)))
    return bytes(made)


class Communicator:
    """Rank 0 sends and rank 1 receives. Call it from one thread at a time, with the GPU active.

    Only `abort` blocks.
    """

    def __init__(self, name: bytes, rank: int, max_blocks: int | None = MAX_BLOCKS) -> None:
        self._handle, self._rank = c_void_p(), rank
        self._stream = driver.create_stream()
        self._waiting: deque[tuple[int, int]] = deque()
        self._launching = False
        self._events: deque[int] = deque()
        blocks = max_blocks or _UNSET
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21700, 0, _UNSET, _UNSET, blocks)
        identifier = _UniqueId.from_buffer_copy(name)
        self._status: int = load().ncclCommInitRankConfig(
            byref(self._handle), 2, identifier, rank, byref(config)
        )

    def ready(self) -> bool:
        """Whether the last call into NCCL is through. Raises any error that NCCL has met."""
        _check(self._status)
        state = c_int()
        _check(load().ncclCommGetAsyncError(self._handle, byref(state)))
        _check(state.value)
        return state.value != _IN_PROGRESS

    def post(self, address: int, size: int) -> None:
        """Send or receive a range of GPU memory, after all that were posted before."""
        self._waiting.append((address, size))
        self._advance()

    def take_ended(self) -> bool:
        """True once for each posted range that has been moved, in order."""
        self._advance()
        if not (self._events and driver.event_done(self._events[0])):
            return False
        driver.call("cuEventDestroy_v2", self._events.popleft())
        return True

    def abort(self) -> None:
        """Free everything, and return once no kernel of NCCL's touches a posted range."""
        load().ncclCommAbort(self._handle)
        driver.call("cuStreamSynchronize", self._stream)
        for event in self._events:
            driver.call("cuEventDestroy_v2", event)
        driver.call("cuStreamDestroy_v2", self._stream)

    def _advance(self) -> None:
        while self.ready():
            if self._launching:  # only now is its kernel on the stream
                self._events.append(driver.record_event(self._stream))
                self._launching = False
            if not self._waiting:
                return
            address, size = self._waiting.popleft()
            move = load().ncclRecv if self._rank else load().ncclSend
            where = c_void_p(address), c_size_t(size), _UINT8, 1 - self._rank
            self._status = move(*where, self._handle, c_void_p(self._stream))
            self._launching = True


def _check(status: int) -> None:
    if status not in (0, _IN_PROGRESS):
        summary = load().ncclGetErrorString(status).decode().partition(" (")[0]
        detail = (load().ncclGetLastError(None) or b"").decode(errors="replace").strip()
        raise TransferError(f"NCCL: {summary}" + (f" ({detail})" if detail else ""))

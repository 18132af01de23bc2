"""The CUDA driver through ctypes: CuPy binds neither virtual memory nor a thread's capture mode."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64
from typing import Any

_CAPTURE_RELAXED = 2
_NOT_READY = 600
_STREAM_NON_BLOCKING = 1
_HIGHEST_PRIORITY = -100  # the driver clamps it
_EVENT_BLOCKING, _EVENT_NO_TIMING = 1, 2


class CudaError(RuntimeError):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *args: Any) -> None:
    """Call a driver function. Integers go as 64 bits, which serves narrower parameters too."""
    _check(name, getattr(_library(), name)(*[c_uint64(a) if type(a) is int else a for a in args]))


def create_stream() -> int:
    return get("cuStreamCreateWithPriority", _STREAM_NON_BLOCKING, c_int(_HIGHEST_PRIORITY))


def record_event(stream: int, blocking: bool = False) -> int:
    """A wait for a `blocking` event sleeps, where one for any other spins."""
    event = get("cuEventCreate", _EVENT_NO_TIMING | _EVENT_BLOCKING * blocking)
    call("cuEventRecord", event, stream)
    return event


def free_memory() -> int:
    return get("cuMemGetInfo_v2", byref(c_uint64()))


def event_done(event: int) -> bool:
    status: int = _library().cuEventQuery(c_uint64(event))
    if status != _NOT_READY:
        _check("cuEventQuery", status)
    return not status


def _check(name: str, status: int) -> None:
    if status:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise CudaError(f"{name}: {(text.value or b'unknown error').decode()}")


def get(name: str, *args: Any) -> int:
    """Call a driver function whose first parameter receives a handle, an address or a size."""
    result = c_uint64()
    call(name, byref(result), *args)
    return result.value


@functools.cache
def _context(index: int) -> int:
    call("cuInit", 0)
    return get("cuDevicePrimaryCtxRetain", get("cuDeviceGet", index))


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Use torch's context on this thread.

    In any capture mode but the relaxed one, merely waiting for an event here would invalidate
    a graph that another thread is capturing.
    """
    mode = c_int(_CAPTURE_RELAXED)
    call("cuCtxPushCurrent_v2", _context(index))
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        get("cuCtxPopCurrent_v2")

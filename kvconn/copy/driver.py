"""The CUDA driver through ctypes: CuPy binds neither virtual memory nor a thread's capture mode."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

_CAPTURE_RELAXED = 2
_NOT_READY = 600
_STREAM_NON_BLOCKING = 1
_HIGHEST_PRIORITY = -100  # the driver clamps it
_EVENT_BLOCKING, _EVENT_NO_TIMING = 1, 2

_declared: dict[str, Any] = {}


class CudaError(RuntimeError):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *args: Any) -> None:
    if status := (_declared.get(name) or _declare(name, args))(*args):
        _fail(name, status)


def _declare(name: str, args: tuple[Any, ...]) -> Any:
    """Integers go as pointers do, in 64 bits, which serves narrower parameters too."""
    function = _library()[name]
    function.argtypes = [type(a) if isinstance(a, ctypes.Structure) else c_void_p for a in args]
    return _declared.setdefault(name, function)


def create_stream() -> int:
    return get("cuStreamCreateWithPriority", _STREAM_NON_BLOCKING, _HIGHEST_PRIORITY)


def create_event(blocking: bool = False) -> int:
    """A wait for a `blocking` event sleeps, where one for any other spins."""
    return get("cuEventCreate", _EVENT_NO_TIMING | _EVENT_BLOCKING * blocking)


def record_event(stream: int, blocking: bool = False) -> int:
    event = create_event(blocking)
    call("cuEventRecord", event, stream)
    return event


def free_memory() -> int:
    return get("cuMemGetInfo_v2", byref(c_uint64()))


def event_done(event: int) -> bool:
    status: int = _library().cuEventQuery(c_uint64(event))
    if status and status != _NOT_READY:
        _fail("cuEventQuery", status)
    return not status


def _fail(name: str, status: int) -> None:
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


class on_device:
    """Use torch's context on this thread.

    In any capture mode but the relaxed one, merely waiting for an event here would invalidate
    a graph that another thread is capturing.
    """

    def __init__(self, index: int) -> None:
        self._index, self._mode = index, byref(c_int(_CAPTURE_RELAXED))

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", _context(self._index))
        call("cuThreadExchangeStreamCaptureMode", self._mode)

    def __exit__(self, *_: object) -> None:
        call("cuThreadExchangeStreamCaptureMode", self._mode)
        call("cuCtxPopCurrent_v2", None)

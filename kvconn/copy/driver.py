"""Calling the CUDA driver through ctypes.

CuPy compiles the kernels, but it binds neither virtual memory nor a thread's capture mode, so
kvconn makes its other CUDA calls itself. Streams, events and other handles are plain integers.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

_LIBRARY = "libcuda.so.1"

# These are constants of cuda.h.
_CAPTURE_MODE_RELAXED = 2
_ERROR_OUT_OF_MEMORY = 2
_ERROR_NOT_READY = 600
_STREAM_NON_BLOCKING = 1
_EVENT_BLOCKING_SYNC = 1
_EVENT_DISABLE_TIMING = 2

_HIGHEST_PRIORITY = -100  # The driver clamps this to its own range.

# These only set the calling thread's state. Giving the GIL up would take longer than they do, and
# would interrupt the model's thread.
_KEEP_THE_GIL = {"cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuThreadExchangeStreamCaptureMode"}

_declared: dict[str, Callable[..., int]] = {}


class CudaError(RuntimeError):
    """A call of the CUDA driver failed."""

    out_of_memory = False


def call(name: str, *args: object) -> None:
    """Call the driver's function `name`, and raise CudaError if it fails."""
    function = _declared.get(name) or _declare(name, args)
    status = function(*args)
    if status:
        raise _error(name, status)


def get(name: str, *args: object) -> int:
    """Call a driver function whose first parameter receives a handle, an address or a size."""
    result = c_uint64()
    call(name, byref(result), *args)
    return result.value


def create_stream() -> int:
    """Create a stream that does not wait for the default one, and whose kernels go first."""
    return get("cuStreamCreateWithPriority", _STREAM_NON_BLOCKING, _HIGHEST_PRIORITY)


def create_event(blocking: bool = False) -> int:
    """Create an event. A thread that waits for it sleeps if it is `blocking`, and else spins."""
    flags = _EVENT_DISABLE_TIMING
    if blocking:
        flags |= _EVENT_BLOCKING_SYNC
    return get("cuEventCreate", flags)


def record_event(stream: int, blocking: bool = False) -> int:
    """Return a new event that follows the work now on `stream`. The caller destroys it."""
    event = create_event(blocking)
    call("cuEventRecord", event, stream)
    return event


def event_done(event: int) -> bool:
    status: int = _library().cuEventQuery(c_uint64(event))
    if status and status != _ERROR_NOT_READY:
        raise _error("cuEventQuery", status)
    return not status


def free_memory() -> int:
    """Return the number of free bytes on the current device."""
    total = c_uint64()
    return get("cuMemGetInfo_v2", byref(total))


class on_device:
    """Within this context manager, the calling thread uses torch's CUDA context for a GPU.

    It also puts the thread into the relaxed capture mode. In any other mode, merely waiting for
    an event would invalidate a graph that another thread is capturing.

    Every copy enters it, so it is a class, which costs less than a generator does.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._other_mode = byref(c_int(_CAPTURE_MODE_RELAXED))  # Swapped with the thread's mode.

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", _primary_context(self._index))
        call("cuThreadExchangeStreamCaptureMode", self._other_mode)

    def __exit__(self, *_: object) -> None:
        call("cuThreadExchangeStreamCaptureMode", self._other_mode)
        call("cuCtxPopCurrent_v2", None)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


@functools.cache
def _primary_context(index: int) -> int:
    call("cuInit", 0)
    device = get("cuDeviceGet", index)
    return get("cuDevicePrimaryCtxRetain", device)


def _declare(name: str, args: tuple[object, ...]) -> Callable[..., int]:
    """Take a function's parameter types from the arguments of its first call.

    A struct is passed by value. Anything else is passed as a pointer is, in 64 bits, which also
    serves for integer parameters that are narrower.
    """
    library = ctypes.PyDLL(_LIBRARY) if name in _KEEP_THE_GIL else _library()
    function = library[name]
    function.argtypes = [
        type(argument) if isinstance(argument, ctypes.Structure) else c_void_p for argument in args
    ]
    return _declared.setdefault(name, function)


def _error(name: str, status: int) -> CudaError:
    text = c_char_p()
    _library().cuGetErrorString(status, byref(text))
    description = text.value or b"unknown error"
    error = CudaError(f"{name}: {description.decode()}")
    error.out_of_memory = status == _ERROR_OUT_OF_MEMORY
    return error

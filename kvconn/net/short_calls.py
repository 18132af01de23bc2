"""Short socket calls that never wait, and so keep the GIL.

Python's own give it up. While an engine's thread runs Python, getting it back takes far longer than
the call, and interrupts that thread. Each function returns how many bytes it moved. That is 0 after
any failure, which the caller then learns of from the ordinary call.
"""

import ctypes
import socket

# More than this takes long enough to be worth giving up the GIL. A whole TLS record fits in it.
MAX_BYTES = 17 << 10

_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

_libc = ctypes.PyDLL(None)
for _function in _libc.recv, _libc.send:
    _function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _function.restype = ctypes.c_ssize_t


def receive(connection: socket.socket, buffer: memoryview, flags: int = 0) -> int:
    if len(buffer) > MAX_BYTES:
        return 0
    start = ctypes.byref(ctypes.c_char.from_buffer(buffer))
    count: int = _libc.recv(connection.fileno(), start, len(buffer), _FLAGS | flags)
    return max(count, 0)


def send(connection: socket.socket, data: memoryview) -> int:
    if len(data) > MAX_BYTES:
        return 0
    count: int = _libc.send(connection.fileno(), bytes(data), len(data), _FLAGS)
    return max(count, 0)

"""Moving an object's bytes from and to a buffer, a block at a time, with notes of progress."""

import io
import os
from contextlib import closing

from botocore.response import StreamingBody

from kvconn.store.backends.progress import note_progress

# A smaller block costs more Python for each byte. A larger one falls out of the CPU's cache.
BLOCK_BYTES = 256 << 10


def download(body: StreamingBody, buffer: memoryview) -> int:
    """Read a reply's body into `buffer`, and return its size.

    If the body does not fit, the rest is left unread, and the size is one more than the buffer's.
    """
    size = 0
    with closing(body):
        # Only a read at the body's end makes botocore check that all of it came.
        while block := body.read(BLOCK_BYTES):
            note_progress()
            room = len(buffer) - size
            if len(block) > room:
                buffer[size:] = block[:room]
                return len(buffer) + 1
            buffer[size : size + len(block)] = block
            size += len(block)
    return size


class Upload(io.RawIOBase):
    """A value as the file that botocore sends. It copies nothing. One thread uses it."""

    def __init__(self, value: memoryview) -> None:
        self._value = value
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._value)}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> memoryview:
        note_progress()
        rest = self._value[self._position :]
        block = rest if size < 0 else rest[:size]
        self._position += len(block)
        return block

    def close(self) -> None:
        self._value = memoryview(b"")  # botocore's objects refer to each other, and so live on.
        super().close()

"""Lossless compression of KV as it passes through a bounce buffer.

Compressed KV is called a *stream*. format.py defines streams and codes them with NumPy, which
host.py uses. cuda.py writes and reads the same bytes on a GPU.
"""

from collections.abc import Sequence
from typing import Protocol

from kvconn.cache.plan import Plan
from kvconn.copy.base import BounceBuffer, Span, Sums
from kvconn.copy.codec.cuda import CudaCodec
from kvconn.copy.codec.host import HostCodec
from kvconn.copy.cuda import CudaBounceBuffer


class Codec(Protocol):
    """A bounce buffer's `gather` and `scatter`, with compression. The buffer's thread uses it.

    A span always has the size of its uncompressed KV. If fewer bytes than that are *stored*, the
    span begins with a stream of that length. Otherwise it holds the KV raw. Checksums are always
    those of the uncompressed KV.
    """

    def gather(self, plan: Plan, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        """Fill `spans` from the cache. Return their checksums, and the bytes stored in each."""

    def scatter(self, plan: Plan | None, spans: Sequence[Span], stored: Sequence[int]) -> Sums:
        """Start to fill the cache from `spans`. A damaged stream shows only in its checksum."""

    def close(self) -> None: ...


def make_codec(bounce_buffer: BounceBuffer) -> Codec:
    if isinstance(bounce_buffer, CudaBounceBuffer):
        return CudaCodec(bounce_buffer)
    return HostCodec(bounce_buffer)

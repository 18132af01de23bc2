"""Lossless compression on the way through a shuttle."""

from collections.abc import Sequence
from typing import Protocol

from kvconn.cache.plan import Plan
from kvconn.copy.base import BounceBuffer, Span, Sums
from kvconn.copy.bounce import CudaBounceBuffer
from kvconn.copy.codec.cuda import CudaCodec
from kvconn.copy.codec.host import HostCodec


class Codec(Protocol):
    """Used as its shuttle is, in turn with it.

    A span has the size of its KV. Its first `stored` bytes are a stream, or all of it is raw.
    Checksums are of the KV.
    """

    def gather(self, plan: Plan, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        """The checksums, and the bytes stored."""

    def scatter(self, plan: Plan | None, spans: Sequence[Span], stored: Sequence[int]) -> Sums:
        """A damaged stream shows only in its checksum."""

    def close(self) -> None: ...


def make_codec(shuttle: BounceBuffer) -> Codec:
    return CudaCodec(shuttle) if isinstance(shuttle, CudaBounceBuffer) else HostCodec(shuttle)

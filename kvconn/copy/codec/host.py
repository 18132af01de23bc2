"""The codec for a cache in host memory."""

from collections.abc import Sequence

import numpy as np

from kvconn.cache.plan import Plan
from kvconn.copy.base import BounceBuffer, Span, Sums
from kvconn.copy.codec.format import Malformed, decode, encode
from kvconn.copy.host import bytes_at

NO_SUM = -1  # A malformed stream gets this, which matches no checksum.


class HostCodec:
    """A Codec that holds no memory between calls. Its bounce buffer's thread uses it."""

    def __init__(self, bounce_buffer: BounceBuffer) -> None:
        self._bounce_buffer = bounce_buffer

    def gather(self, plan: Plan, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        wait_for_sums = self._bounce_buffer.gather(plan, spans)
        sums = wait_for_sums()
        stored = []
        for address, size in spans:
            span = bytes_at(address, size)
            stream = encode(span)
            if stream is None:
                stored.append(size)
            else:
                span[: len(stream)] = stream
                stored.append(len(stream))
        return sums, stored

    def scatter(self, plan: Plan | None, spans: Sequence[Span], stored: Sequence[int]) -> Sums:
        kvs = []
        malformed = []
        for index, ((address, size), stored_bytes) in enumerate(zip(spans, stored, strict=True)):
            if stored_bytes >= size:
                kvs.append(bytes_at(address, size))
                continue
            # The span may be a store's own memory, so the stream is not decoded in place.
            kv = np.zeros(size, np.uint8)
            kvs.append(kv)
            try:
                decode(bytes_at(address, stored_bytes), kv)
            except Malformed:
                malformed.append(index)
        wait_for_sums = self._bounce_buffer.scatter(plan, [(kv.ctypes.data, len(kv)) for kv in kvs])
        sums = wait_for_sums()
        for index in malformed:
            sums[index] = NO_SUM
        return lambda: sums

    def close(self) -> None:
        pass

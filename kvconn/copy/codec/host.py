"""The codec beside a shuttle in host memory."""

from collections.abc import Sequence

import numpy as np

from kvconn.cache.plan import Plan
from kvconn.copy.base import BounceBuffer, Span, Sums
from kvconn.copy.codec import format as stream
from kvconn.copy.host import array_at

NO_SUM = -1  # matches no checksum


class HostCodec:
    def __init__(self, shuttle: BounceBuffer) -> None:
        self._shuttle = shuttle

    def gather(self, plan: Plan, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        sums, stored = self._shuttle.gather(plan, spans), []
        for kv in (_bytes(*span) for span in spans):
            if (packed := stream.encode(kv)) is not None:
                kv[: len(packed)] = packed
            stored.append(len(kv if packed is None else packed))
        return sums, stored

    def scatter(self, plan: Plan | None, spans: Sequence[Span], stored: Sequence[int]) -> Sums:
        kvs, malformed = [_bytes(*span) for span in spans], set()
        for index, (span, count) in enumerate(zip(kvs, stored, strict=True)):
            if count < len(span):
                kvs[index] = np.zeros_like(span)  # the span may be a store's own memory
                try:
                    stream.decode(span[:count], kvs[index])
                except stream.Malformed:
                    malformed.add(index)
        sums = self._shuttle.scatter(plan, [(kv.ctypes.data, len(kv)) for kv in kvs])()
        return [NO_SUM if index in malformed else total for index, total in enumerate(sums)].copy

    def close(self) -> None:
        """It holds no memory between calls."""


def _bytes(address: int, size: int) -> np.ndarray:
    return array_at(address, (size,), (1,))

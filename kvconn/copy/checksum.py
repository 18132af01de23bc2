"""The checksum of a chunk, which kernels/copy.cu works out in any order and any access width.

The chunk is rows of 1,024 little-endian 32-bit words, padded with zeros. Each word is multiplied
by an odd key for its row and one for its column, and all are added modulo 2**64.
"""

import functools

import numpy as np

COLUMNS = 1024
PARTS = 128  # a result is this many 64-bit words to add up: one for each warp
RESULT_BYTES = 8 * PARTS


def of_bytes(data: np.ndarray) -> int:
    rows, rest = divmod(len(data), 4 * COLUMNS)
    whole = data[: len(data) - rest].view("<u4").reshape(rows, COLUMNS)
    sums = np.einsum("ij,j->i", whole, _COLUMN_KEYS)
    if rest:
        last = np.zeros(4 * COLUMNS, np.uint8)
        last[:rest] = data[-rest:]
        sums = np.append(sums, last.view("<u4") @ _COLUMN_KEYS)
    return int(sums @ _keys(COLUMNS, len(sums)))


@functools.lru_cache(maxsize=32)
def _keys(first: int, count: int) -> np.ndarray:
    keys = np.arange(first + 1, first + 1 + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return keys ^ keys >> np.uint64(32) | np.uint64(1)


_COLUMN_KEYS = _keys(0, COLUMNS)

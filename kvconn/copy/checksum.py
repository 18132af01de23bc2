"""The checksum of KV in a store or on a socket, in NumPy. kernels/copy.cu computes the same one.

The bytes are read as rows of 1,024 little-endian 32-bit words, padded with zeros. Each word is
multiplied by an odd key for its row and by one for its column, and the products are added modulo
2**64. A GPU can therefore add them in any order and with any access width while it copies.
"""

import functools

import numpy as np

COLUMNS = 1024
ROW_BYTES = 4 * COLUMNS

# A plan's checksum comes as this many 64-bit words, one for each thread block, to be added up. An
# H100 runs 264 of those blocks at once.
PARTS = 256
RESULT_BYTES = 8 * PARTS


def of_bytes(data: np.ndarray) -> int:
    """Return the checksum of a one-dimensional array of uint8."""
    rows, tail_bytes = divmod(len(data), ROW_BYTES)
    words = data[: rows * ROW_BYTES].view("<u4").reshape(rows, COLUMNS)
    row_sums = np.einsum("ij,j->i", words, _COLUMN_KEYS)
    if tail_bytes:
        last_row = np.zeros(ROW_BYTES, np.uint8)
        last_row[:tail_bytes] = data[-tail_bytes:]
        row_sums = np.append(row_sums, last_row.view("<u4") @ _COLUMN_KEYS)
    row_keys = _keys(COLUMNS, len(row_sums))
    return int(row_sums @ row_keys)


@functools.lru_cache(maxsize=32)
def _keys(first: int, count: int) -> np.ndarray:
    """Return `count` keys from number `first`. The columns' keys come first, and then the rows'."""
    keys = np.arange(first + 1, first + 1 + count, dtype=np.uint64)
    keys *= np.uint64(0x9E3779B97F4A7C15)
    keys ^= keys >> np.uint64(32)
    keys *= np.uint64(0xD6E8FEB86659FD93)
    keys ^= keys >> np.uint64(32)
    return keys | np.uint64(1)


_COLUMN_KEYS = _keys(0, COLUMNS)

"""Random KV that compresses, and a decoder that was written from docs/format.md alone."""

import struct

import torch

EXPONENT_MASK = 0x7F80


def tame(raw):
    """Make random bytes compressible, by crowding their bf16 exponents into a few values.

    Nine in ten exponents become one of 7, and the rest one of 24 others, so that all three
    lengths of code occur.
    """
    values = raw.contiguous().view(torch.int16)
    exponents = (values >> 7) & 255
    exponents = torch.where(exponents < 232, 120 + exponents % 7, exponents - 150)
    crowded = (values & ~EXPONENT_MASK) | (exponents << 7)
    return crowded.view(torch.uint8)


def documented_decode(stream, size):
    """Decode a stream for `size` bytes of KV. The figures are the page's, and not the code's."""
    tiles, tail_bytes = divmod(size, 8192)
    plane_starts = [32 + 4096 * tiles + 512 * tiles * bit for bit in range(3)]
    offsets_start = 32 + 5632 * tiles
    values = []
    for tile in range(tiles):
        first_nibble, next_rare = struct.unpack_from("<II", stream, offsets_start + 8 * tile)
        escapes = 0
        for index in range(4096 * tile, 4096 * (tile + 1)):
            rank = 0
            for bit, start in enumerate(plane_starts):
                rank |= ((stream[start + index // 8] >> (index % 8)) & 1) << bit
            if rank == 7:
                two_nibbles = stream[first_nibble + escapes // 2]
                rank += (two_nibbles >> (escapes % 2 * 4)) & 15
                escapes += 1
            if rank == 22:
                exponent = stream[next_rare]
                next_rare += 1
            else:
                exponent = stream[rank]
            sign, fraction = divmod(stream[32 + index], 128)
            values.append((sign << 15) | (exponent << 7) | fraction)
    tail_start = offsets_start + 8 * tiles
    return struct.pack(f"<{len(values)}H", *values) + stream[tail_start : tail_start + tail_bytes]

"""KV that shrinks, and a decoder written from docs/format.md alone."""

import struct

import torch


def tame(raw):
    """Random bytes, with their exponents crowded so that all three lengths of code occur."""
    values = raw.contiguous().view(torch.int16)
    exponents = values >> 7 & 255
    exponents = torch.where(exponents < 232, 120 + exponents % 7, exponents - 150)
    return (values & ~0x7F80 | exponents << 7).view(torch.uint8)


def documented_decode(stream, size):
    tiles, tail = divmod(size, 8192)
    planes = [32 + 4096 * tiles + 512 * tiles * bit for bit in range(3)]
    directory, values = 32 + 5632 * tiles, []
    for tile in range(tiles):
        nibbles, rare = struct.unpack_from("<II", stream, directory + 8 * tile)
        escapes = 0
        for i in range(4096 * tile, 4096 * tile + 4096):
            rank = sum((stream[at + i // 8] >> i % 8 & 1) << bit for bit, at in enumerate(planes))
            if rank == 7:
                rank += stream[nibbles + escapes // 2] >> escapes % 2 * 4 & 15
                escapes += 1
            exponent = stream[rare if rank == 22 else rank]
            rare += rank == 22
            values.append(stream[32 + i] >> 7 << 15 | exponent << 7 | stream[32 + i] & 127)
    return struct.pack(f"<{len(values)}H", *values) + stream[directory + 8 * tiles :][:tail]

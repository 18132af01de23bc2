"""The checksum, as a plan computes it on either device and as its definition reads."""

import random
from contextlib import closing

import numpy as np
import pytest
import torch

from kvconn.cache.plan import Checksum, Route, plan
from kvconn.cache.sharding import assign
from kvconn.cache.slots import packed_slots, token_bytes
from kvconn.copy import checksum, make_copier
from tests.helpers.caches import DTYPES, Geometry, random_engine


def naive_key(index):
    key = (index + 1) * 0x9E3779B97F4A7C15 % 2**64
    key = (key ^ (key >> 32)) * 0xD6E8FEB86659FD93 % 2**64
    return (key ^ (key >> 32)) | 1


def naive_checksum(data):
    total = 0
    for offset in range(0, len(data), 4):
        word = int.from_bytes(data[offset : offset + 4], "little")
        row, column = divmod(offset // 4, 1024)
        total += word * naive_key(column) * naive_key(1024 + row)
    return total % 2**64


@pytest.mark.parametrize("seed", range(30))
def test_the_checksum_is_the_same_at_any_alignment_and_either_end(device, seed):
    rng = random.Random(seed)
    aligned = seed % 2 == 1
    widths = [16, 64] if aligned else [1, 3, 4, 8, 20]
    model = Geometry(dtype=rng.choice(DTYPES), widths=(rng.choice(widths), rng.choice(widths)))
    geometry = random_engine(rng, model, aligned)[0]
    tokens = rng.randrange(1, 60)
    cache, _ = geometry.build(seed, device)
    spec = cache.spec
    slices = assign([spec], spec)[0]

    size = tokens * token_bytes(spec, slices)
    slot = torch.zeros(size, dtype=torch.uint8, device=device)
    result = torch.zeros(checksum.RESULT_BYTES, dtype=torch.uint8, device=device)
    one_address = range(slot.data_ptr(), slot.data_ptr() + 1, 4096)
    slots = packed_slots(spec, slices, device, one_address, tokens)
    blocks = range(geometry.blocks)
    into_slot = plan(Route(spec, slots, slices), blocks, [0], tokens)
    out_of_slot = plan(Route(slots, spec, slices), [0], blocks[::-1], tokens)
    order = Checksum(slot.data_ptr(), size, result.data_ptr())

    with closing(make_copier(cache.device)) as copier:
        for copy in (into_slot, out_of_slot):
            result.zero_()
            copier.fence().synchronize()
            copier.run([copy._replace(checksum=order)])
            total = int(result.cpu().numpy().view(np.uint64).sum())
            assert total == naive_checksum(slot.cpu().numpy().tobytes())
            assert total != 0


def test_the_checksum_notices_flips_and_swaps():
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, 3 * 4096 + 5, np.uint8)
    sums = {checksum.of_bytes(data)}
    for first, second in rng.choice(3072, (300, 2), replace=False):
        flipped = data.copy()
        flipped[[4 * first + 3, 4 * second + 3]] ^= 0x80  # These are the top bits of two words.
        sums.add(checksum.of_bytes(flipped))

        swapped = data.copy()
        words = swapped[:-5].view(np.uint32)
        words[[first, second]] = words[[second, first]]
        sums.add(checksum.of_bytes(swapped))
    assert len(sums) == 601

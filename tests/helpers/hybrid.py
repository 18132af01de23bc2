"""A hybrid cache with every kind of layer, one request's blocks in it, and what a load leaves."""

import hashlib

import torch

import kvconn
from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.cache.spec import Group
from kvconn.cache.tensors import GroupedCache, Pages
from tests.helpers.caches import move_bytes

BLOCKS = 96
PAGE_BYTES = 4608
KV_BYTES = 512  # A page of attention holds 16 tokens of 32 bytes.
PACKED_BYTES = 132
STATE_BYTES = 4100
TOKENS = 300


class Hybrid:
    """A geometry with full attention, opaque pages, a sliding window and two recurrent states.

    As in vLLM, every group lies over the same memory, which here is two arrays of pages.
    """

    def build(self, seed, device="cpu", vmm=False):
        # A sample store holds these bytes, so they must not depend on torch's random numbers.
        data = hashlib.shake_128(b"%d" % seed).digest(2 * BLOCKS * PAGE_BYTES)
        raw = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        raw = move_bytes(raw, device, vmm)
        first, second = raw.view(2, BLOCKS, PAGE_BYTES)
        attention = kvconn.Layer.packed_kv(
            first[:, :KV_BYTES].unflatten(1, (16, 2, 16)).transpose(1, 2)
        )
        packed = Pages(second[:, :PACKED_BYTES], tokens=16, form="packed")
        states = {
            "state 0": Pages(first[:, :STATE_BYTES], tokens=1, form="state"),
            "state 1": Pages(second[:, :STATE_BYTES], tokens=1, form="state"),
        }
        groups = [
            (Group(16), {"full": attention, "packed": packed}),
            (Group(16, window=40), {"window": attention}),
            (Group(1, state=True), states),
        ]
        return GroupedCache(groups), raw


def block_tables(first):
    full = range(first, first + 19)
    window = [NULL_BLOCK] * 16 + [first + 22, first + 21, first + 20]
    state = [first + 30]
    return BlockTables([full, window, state])


SOURCE_TABLES = block_tables(40)
DEST_TABLES = block_tables(5)


def expect_load(decoder, start):
    """Write into `decoder.expected` what a load from position `start` should leave there."""
    _, source_bytes = Hybrid().build(0)
    source = source_bytes.view(2, BLOCKS, PAGE_BYTES)
    dest = decoder.expected.view(2, BLOCKS, PAGE_BYTES)
    source_full, source_window, source_state = SOURCE_TABLES
    dest_full, dest_window, dest_state = DEST_TABLES
    for position in range(start, TOKENS):
        index, token = divmod(position, 16)
        row = slice(32 * token, 32 * (token + 1))
        dest[0, dest_full[index], row] = source[0, source_full[index], row]
        dest[1, dest_full[index], :PACKED_BYTES] = source[1, source_full[index], :PACKED_BYTES]
        if position >= 256:  # The window's first block begins here.
            dest[0, dest_window[index], row] = source[0, source_window[index], row]
    dest[:, dest_state[0], :STATE_BYTES] = source[:, source_state[0], :STATE_BYTES]

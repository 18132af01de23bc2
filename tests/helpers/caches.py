"""Caches of any geometry over random bytes, and a naive copy to compare kvconn's with."""

import ctypes
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch

import kvconn
from kvconn.cache.spec import ceil_div
from kvconn.copy import driver

# The order of the dimensions in memory: Layer, Block, Head, tokeN and Channel.
LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]

VMM_ALLOCATION_BYTES = 2 << 20

# These are constants of cuda.h.
ALLOCATION_PINNED = 1
HANDLE_POSIX_FD = 1
LOCATION_DEVICE = 1
ACCESS_READ_WRITE = 3


@dataclass(frozen=True)
class Geometry:
    """The shape and the layout of one rank's cache."""

    form: str = "packed"  # K and V are "packed" in one tensor or "separate", or this is "mla".
    layout: str = "LBNHC"
    dtype: torch.dtype = torch.bfloat16
    layers: tuple = ("a", "b", "c")
    heads: int = 2
    first_head: int = 0
    total_heads: int | None = None
    widths: tuple = (32, 32)  # The elements in K and in V. A latent has their sum.
    blocks: int = 64
    block_size: int = 16
    pages_per_block: int = 1
    padding: int = 0  # The unused elements after each head.
    offset: int = 0  # The unused elements before the first one.
    scales: tuple = ()

    def build(self, seed, device="cpu", vmm=False):
        """Return a cache of random bytes, and all of its memory as a tensor of bytes."""
        arrays = 2 if self.form == "separate" else 1
        elements = self.offset + arrays * math.prod(self._sizes().values())
        generator = torch.Generator().manual_seed(seed)
        size = elements * self.dtype.itemsize
        raw = torch.randint(256, (size,), dtype=torch.uint8, generator=generator)
        raw = move_bytes(raw, device, vmm)
        return self.over(raw), raw

    def over(self, raw):
        """Return a cache of this geometry that lies over the bytes of `raw`."""
        sizes = self._sizes()
        shape_in_memory = [sizes[letter] for letter in self.layout]
        arrays = raw.view(self.dtype)[self.offset :].view(-1, *shape_in_memory)
        order = [1 + self.layout.index(letter) for letter in "LBHNC"]
        arrays = arrays.permute(0, *order)
        layers = {name: self._layer(arrays[:, index]) for index, name in enumerate(self.layers)}
        return kvconn.KVCache(layers, self.block_size)

    def _layer(self, arrays):
        """Describe one layer. `arrays` holds K's and V's if they are separate, and else one."""
        k_width, v_width = self.widths
        shard = {
            "first_head": self.first_head,
            "total_heads": self.total_heads,
            "scales": self.scales,
        }
        if self.form == "separate":
            return kvconn.Layer.kv(arrays[0, ..., :k_width], arrays[1, ..., :v_width], **shard)
        unpadded = arrays[0, ..., : k_width + v_width]
        if self.form == "mla":
            return kvconn.Layer.mla(unpadded)
        return kvconn.Layer.packed_kv(unpadded, k_width=k_width, **shard)

    def _sizes(self):
        width = max(self.widths) if self.form == "separate" else sum(self.widths)
        return {
            "L": len(self.layers),
            "B": self.blocks * self.pages_per_block,
            "H": self.heads,
            "N": self.block_size // self.pages_per_block,
            "C": width + self.padding,
        }


def random_engine(rng, model, aligned):
    """Return the geometry of each rank of an engine with a random TP, PP, block size and layout."""
    block_size = rng.choice([1, 3, 4, 16, 48, 64, 300])
    base = replace(
        model,
        form=model.form if model.form == "mla" else rng.choice(["packed", "separate"]),
        layout=rng.choice(LAYOUTS),
        block_size=block_size,
        blocks=100 // block_size + 3,
        pages_per_block=rng.choice([n for n in (1, 1, 2, 3, 4) if block_size % n == 0]),
        padding=0 if aligned else rng.choice([0, 1, 2, 4]),
        offset=0 if aligned else rng.choice([0, 1, 2, 4]),
    )
    tp = rng.choice([1, 2, 4, 8])
    one_stage = [model.layers]
    two_stages = [model.layers[:1], model.layers[1:]]
    stages = rng.choice([one_stage, two_stages])
    return [rank for layers in stages for rank in tp_ranks(replace(base, layers=layers), tp)]


def tp_ranks(model, tp):
    """Shard the heads of `model` over `tp` ranks, repeating them if there are more ranks."""
    heads = max(1, model.heads // tp)
    return [
        replace(model, heads=heads, first_head=rank * model.heads // tp, total_heads=model.heads)
        for rank in range(tp)
    ]


def cells(cache, name, blocks, position):
    """Return one token of one layer as [head, byte] views: K and V, or the latent."""
    block_index, token_in_block = divmod(position, cache.block_size)
    slot = blocks[block_index] * cache.block_size + token_in_block
    tensors = cache.layers[name].tensors
    page, token_in_page = divmod(slot, tensors[0].shape[2])
    return [tensor.view(torch.uint8)[page, :, token_in_page] for tensor in tensors]


def naive_copy(sources, source_blocks, dest, dest_blocks, tokens, source_start=0, dest_start=0):
    """Copy token by token and head by head, from whichever source holds each head."""
    for name, layer in dest.layers.items():
        holders = [source for source in sources if name in source.layers]
        for source in holders:
            head_shift = layer.first_head - source.layers[name].first_head
            for token in range(tokens):
                source_cells = cells(source, name, source_blocks, source_start + token)
                dest_cells = cells(dest, name, dest_blocks, dest_start + token)
                for source_cell, dest_cell in zip(source_cells, dest_cells, strict=True):
                    _copy_shared_heads(source_cell, dest_cell, head_shift)


def _copy_shared_heads(source_cell, dest_cell, head_shift):
    for head in range(len(dest_cell)):
        if 0 <= head + head_shift < len(source_cell):
            dest_cell[head] = source_cell[head + head_shift]


def move_bytes(raw, device, vmm):
    """Return the bytes of `raw` on `device`, or in VMM memory if `vmm` is set."""
    if vmm:
        return vmm_bytes(len(raw)).copy_(raw)
    return raw.to(device)


def vmm_bytes(size):
    """Return exportable VMM memory on GPU 0, in several adjoining allocations. None is freed."""
    torch.cuda.init()
    step = VMM_ALLOCATION_BYTES
    total = ceil_div(size, step) * step
    properties = (ctypes.c_int * 8)(ALLOCATION_PINNED, HANDLE_POSIX_FD, LOCATION_DEVICE, 0)
    access = (ctypes.c_int * 3)(LOCATION_DEVICE, 0, ACCESS_READ_WRITE)
    with driver.on_device(0):
        base = driver.get("cuMemAddressReserve", total, 0, 0, 0)
        for address in range(base, base + total, step):
            handle = driver.get("cuMemCreate", step, properties, 0)
            driver.call("cuMemMap", address, step, 0, handle, 0)
        driver.call("cuMemSetAccess", base, total, access, 1)
    interface = {"shape": (size,), "typestr": "|u1", "data": (base, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

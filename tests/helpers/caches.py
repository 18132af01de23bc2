"""Caches of any geometry over random bytes, and a naive way to address them."""

import ctypes
import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

import kvconn
from kvconn.copy import driver

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


@dataclass(frozen=True)
class Geometry:
    form: str = "packed"  # or "separate", or "mla"
    layout: str = "LBNHC"
    dtype: torch.dtype = torch.bfloat16
    layers: tuple = ("a", "b", "c")
    heads: int = 2
    first_head: int = 0
    total_heads: int | None = None
    widths: tuple = (32, 32)
    blocks: int = 64
    block_size: int = 16
    pages_per_block: int = 1
    padding: int = 0  # elements after every row
    offset: int = 0  # elements before the first
    scales: tuple = ()

    def build(self, seed, device="cpu", vmm=False):
        """The cache, and all of its memory as bytes."""
        elements = self.offset + math.prod(self._sizes().values()) * (1 + (self.form == "separate"))
        generator = torch.Generator().manual_seed(seed)
        size = (elements * self.dtype.itemsize,)
        raw = torch.randint(256, size, dtype=torch.uint8, generator=generator)
        raw = vmm_bytes(len(raw)).copy_(raw) if vmm else raw.to(device)
        return self.over(raw), raw

    def over(self, raw):
        sizes = self._sizes()
        arrays = raw.view(self.dtype)[self.offset :].view(-1, *(sizes[d] for d in self.layout))
        arrays = arrays.permute(0, *(1 + self.layout.index(d) for d in "LBHNC"))
        shard = {
            "first_head": self.first_head,
            "total_heads": self.total_heads,
            "scales": self.scales,
        }
        layers = {}
        for index, name in enumerate(self.layers):
            first, last = arrays[0, index], arrays[-1, index]
            if self.form == "mla":
                layers[name] = kvconn.Layer.mla(first[..., : sum(self.widths)])
            elif self.form == "packed":
                packed = first[..., : sum(self.widths)]
                layers[name] = kvconn.Layer.packed_kv(packed, k_width=self.widths[0], **shard)
            else:
                k, v = first[..., : self.widths[0]], last[..., : self.widths[1]]
                layers[name] = kvconn.Layer.kv(k, v, **shard)
        return kvconn.KVCache(layers, self.block_size)

    def _sizes(self):
        width = max(self.widths) if self.form == "separate" else sum(self.widths)
        return {
            "L": len(self.layers),
            "B": self.blocks * self.pages_per_block,
            "H": self.heads,
            "N": self.block_size // self.pages_per_block,
            "C": width + self.padding,
        }


def cells(cache, name, blocks, position):
    """One token of one layer as views [head, byte], one for each of K and V or the latent."""
    slot = blocks[position // cache.block_size] * cache.block_size + position % cache.block_size
    tensors = cache.layers[name].tensors
    page, token = divmod(slot, tensors[0].shape[2])
    return [tensor.view(torch.uint8)[page, :, token] for tensor in tensors]


def naive_copy(sources, source_blocks, dest, dest_blocks, tokens, source_start=0, dest_start=0):
    """Token by token and head by head, from whichever source holds each."""
    for name, layer in dest.layers.items():
        for source in (source for source in sources if name in source.layers):
            shift = layer.first_head - source.layers[name].first_head
            for i in range(tokens):
                theirs = cells(source, name, source_blocks, source_start + i)
                ours = cells(dest, name, dest_blocks, dest_start + i)
                for a, b in zip(theirs, ours, strict=True):
                    for head in range(len(b)):
                        if 0 <= head + shift < len(a):
                            b[head] = a[head + shift]


def vmm_bytes(size, chunk=2 << 20):
    """Exportable VMM memory in several adjoining allocations. It is never freed."""
    torch.cuda.init()
    total = -(-size // chunk) * chunk
    with driver.on_device(0):
        base = driver.get("cuMemAddressReserve", total, 0, 0, 0)
        for address in range(base, base + total, chunk):
            pinned_fd_device0 = (ctypes.c_int * 8)(1, 1, 1, 0)
            handle = driver.get("cuMemCreate", chunk, pinned_fd_device0, 0)
            driver.call("cuMemMap", address, chunk, 0, handle, 0)
        driver.call("cuMemSetAccess", base, total, (ctypes.c_int * 3)(1, 0, 3), 1)
    interface = {"shape": (size,), "typestr": "|u1", "data": (base, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

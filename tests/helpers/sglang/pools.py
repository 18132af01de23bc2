"""SGLang's real host pools, full of random bytes, and its own reading of their pages."""

import hashlib
import random

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost

from kvconn.engines.sglang.standalone import SELECTION, create_backend, host_pool

PAGES = 8
SHAPES = {  # layers, heads, widths and the page size
    "olmo-2-7b": (32, 32, (128, 128), 12),  # a page is an entry and a half
    "deepseek-v3": (61, 1, (576,), 64),
    "mha": (3, 2, (24, 24), 4),
    "mla": (3, 1, (96,), 4),
    "narrow-v": (3, 2, (24, 16), 4),
}


def make(shape, layout="page_first", pages=PAGES, **changes):
    if shape.startswith("mamba"):
        return _mamba(layout, pages, side_state=shape != "mamba")
    if shape == "indexer":
        return _indexer(layout, pages)
    sizes = dict(zip(("layers", "heads", "widths", "page_size"), SHAPES[shape], strict=True))
    if layout in ("page_first_direct", "page_head") and sizes["layers"] > pages:
        pages, sizes["page_size"] = sizes["layers"], 4  # SGLang wants a page for each layer
    return fill(host_pool(**sizes | changes, pages=pages, layout=layout))


def _mamba(layout, pages, side_state):
    states = info.MambaStateBufferInfo(
        temporal=torch.empty(5, pages, 16, 128, 129),  # more than an entry
        conv=(torch.empty(5, pages, 33, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.empty(pages, 7),) if side_state else (),
    )
    return fill(MambaPoolHost(states, 1, 0, device_capacity=pages, pin_memory=False, layout=layout))


def _indexer(layout, pages):
    form = info.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    buffers = tuple(torch.empty(2, form.page_bytes(4), dtype=torch.uint8) for _ in range(3))
    pool = DSAIndexerPoolHost(
        info.IndexKeyBufferInfo(page_size=4, buffers=buffers, compress_ratio=1, key_layout=form),
        layer_mapping={layer: layer for layer in range(3)},
        target_device_layer_num=3,
        num_host_pages=pages,
        transfer_page_size=4,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.bfloat16,
        pin_memory=False,
    )
    return fill(pool)


def buffers(pool):
    held = getattr(pool, "index_k_with_scale_buffer", None)
    held = pool.kv_buffer if held is None else held
    return [held] if isinstance(held, torch.Tensor) else held


def fill(pool):
    generator = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))
    for buffer in buffers(pool):
        flat = buffer.view(-1).view(torch.uint8)
        words = flat[: len(flat) // 8 * 8].view(torch.int64)
        words.random_(-(1 << 63), None, generator=generator)
    return pool


def digests(pool):
    """Of every page, so that a write beside its place shows too."""

    def parts(start):
        if isinstance(pool.__dict__.get("kv_buffer"), tuple):  # SGLang has no flat page of these
            at = start // pool.page_size if pool.layout == "page_first_direct" else start
            count = 1 if pool.layout == "page_first_direct" else pool.page_size
            return [buffer[at : at + count] for buffer in pool.kv_buffer]
        return [pool.get_data_page(start)]

    return [
        hashlib.sha1(b"".join(p.view(torch.uint8).numpy().tobytes() for p in parts(start))).digest()
        for start in range(0, pool.size, pool.page_size)
    ]


def slots(pool, pages):
    return (torch.tensor(pages)[:, None] * pool.page_size + torch.arange(pool.page_size)).view(-1)


def names(count, prompt=""):
    return [hashlib.sha256(f"{prompt}{page}".encode()).hexdigest() for page in range(count)]


def transfer(name, pool, keys, pages):
    return PoolTransfer(name, host_indices=slots(pool, pages), keys=keys)


def backend_for(pools, options, **fields):
    pools = pools if isinstance(pools, dict) else {"kv": pools}
    backend = create_backend("dynamic", pools["kv"], SELECTION | options, **fields)
    for name, pool in pools.items():
        backend.register_mem_host_pool_v2(pool, name)
    return backend


class Engine:
    """A process's pools and back end, with the calls that SGLang's controller would make."""

    def start(self, shapes, options):
        self.pools = {name: make(*shape) for name, shape in shapes.items()}
        self.backend = backend_for(self.pools, options)
        return self.digests()

    def digests(self):
        return {name: digests(pool) for name, pool in self.pools.items()}

    def save(self, calls, keys, pages):
        pool = self.pools["kv"]
        if calls == "plain":
            flat = [pool.get_data_page(page * pool.page_size) for page in pages]
            return self.backend.batch_set(keys, flat)
        if calls == "v1":
            return all(self.backend.batch_set_v1(keys, slots(pool, pages)))
        return self._v2(self.backend.batch_set_v2, keys, pages)

    def load(self, calls, keys, pages):
        pool = self.pools["kv"]
        assert self.backend.batch_exists([*keys, "absent", keys[0]]) == len(keys)
        if calls == "plain":
            flat = self.backend.batch_get(keys, [pool.get_dummy_flat_data_page() for _ in keys])
            for page, data in zip(pages, flat, strict=True):
                pool.set_from_flat_data_page(page * pool.page_size, data)
            return True
        if calls == "v1":
            return all(self.backend.batch_get_v1(keys, slots(pool, pages)))
        return self._v2(self.backend.batch_get_v2, keys, pages)

    def stop(self):
        self.backend.close()

    def _v2(self, call, keys, pages):
        results = call([transfer(name, pool, keys, pages) for name, pool in self.pools.items()])
        return results == {name: [True] * len(keys) for name in self.pools}

"""SGLang's real host pools, filled with random bytes, and calls that move their pages.

Pages are compared through SGLang's own view of them, and never through kvconn's.
"""

import hashlib
import random

import torch
from sglang.srt.mem_cache import device_pool_info
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost

from kvconn.engines.sglang.standalone import SELECTION, create_backend, host_pool
from tests.helpers.sglang import cpu  # noqa: F401  Much of SGLang imports only with its stand-ins.

DEFAULT_PAGES = 8
SHAPES = {
    # A page of this shape takes one entry and a half.
    "olmo-2-7b": {"layers": 32, "heads": 32, "widths": (128, 128), "page_size": 12},
    "deepseek-v3": {"layers": 61, "heads": 1, "widths": (576,), "page_size": 64},
    "mha": {"layers": 3, "heads": 2, "widths": (24, 24), "page_size": 4},
    "mla": {"layers": 3, "heads": 1, "widths": (96,), "page_size": 4},
    "narrow-v": {"layers": 3, "heads": 2, "widths": (24, 16), "page_size": 4},
}


def make_pool(shape, layout="page_first", pages=DEFAULT_PAGES, **changes):
    """`shape` is a key of SHAPES, or "indexer", "mamba" or "mamba with a side state"."""
    if shape.startswith("mamba"):
        pool = _mamba_pool(layout, pages, has_side_state=shape != "mamba")
    elif shape == "indexer":
        pool = _indexer_pool(layout, pages)
    else:
        sizes = dict(SHAPES[shape])
        if layout in ("page_first_direct", "page_head") and sizes["layers"] > pages:
            # In these layouts SGLang needs at least as many pages as layers.
            pages = sizes["layers"]
            sizes["page_size"] = 4
        pool = host_pool(**sizes | changes, pages=pages, layout=layout)
    fill_randomly(pool)
    return pool


def _mamba_pool(layout, pages, has_side_state):
    states = device_pool_info.MambaStateBufferInfo(
        temporal=torch.empty(5, pages, 16, 128, 129),  # One page of this is larger than an entry.
        conv=(torch.empty(5, pages, 33, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.empty(pages, 7),) if has_side_state else (),
    )
    return MambaPoolHost(states, 1, 0, device_capacity=pages, pin_memory=False, layout=layout)


def _indexer_pool(layout, pages):
    layers = 3
    page_size = 4
    key_layout = device_pool_info.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    shape = (2, key_layout.page_bytes(page_size))
    buffers = tuple(torch.empty(shape, dtype=torch.uint8) for _ in range(layers))
    device_pool = device_pool_info.IndexKeyBufferInfo(
        page_size=page_size, buffers=buffers, compress_ratio=1, key_layout=key_layout
    )
    return DSAIndexerPoolHost(
        device_pool,
        layer_mapping={layer: layer for layer in range(layers)},
        target_device_layer_num=layers,
        num_host_pages=pages,
        transfer_page_size=page_size,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.bfloat16,
        pin_memory=False,
    )


def fill_randomly(pool):
    # The seed differs in each process, so that two pools never start out equal.
    generator = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))
    for buffer in _buffers(pool):
        as_bytes = buffer.view(-1).view(torch.uint8)
        words = as_bytes[: len(as_bytes) // 8 * 8].view(torch.int64)
        words.random_(-(1 << 63), None, generator=generator)


def _buffers(pool):
    held = getattr(pool, "index_k_with_scale_buffer", None)
    if held is None:
        held = pool.kv_buffer
    return [held] if isinstance(held, torch.Tensor) else held


def page_digests(pool):
    """Return a hash of every page, so that a write to a wrong page shows too."""
    digests = []
    for first_slot in range(0, pool.size, pool.page_size):
        digest = hashlib.sha1()
        for tensor in _page_tensors(pool, first_slot):
            digest.update(tensor.view(torch.uint8).numpy().tobytes())
        digests.append(digest.digest())
    return digests


def _page_tensors(pool, first_slot):
    # Where K and V differ in width, they lie in two buffers, and SGLang has no flat page of them.
    if not isinstance(vars(pool).get("kv_buffer"), tuple):
        return [pool.get_data_page(first_slot)]
    if pool.layout == "page_first_direct":
        page = first_slot // pool.page_size
        return [buffer[page : page + 1] for buffer in pool.kv_buffer]
    return [buffer[first_slot : first_slot + pool.page_size] for buffer in pool.kv_buffer]


def slots(pool, pages):
    """Return the token slots of the pages with these numbers, as SGLang's `host_indices`."""
    first_slots = torch.tensor(pages) * pool.page_size
    return (first_slots[:, None] + torch.arange(pool.page_size)).view(-1)


def page_keys(count, prompt=""):
    return [hashlib.sha256(f"{prompt}{page}".encode()).hexdigest() for page in range(count)]


def transfers(pools, keys, pages):
    """Return what the v2 calls take to move the same pages of every pool in a dict."""
    return [
        PoolTransfer(name, host_indices=slots(pool, pages), keys=keys)
        for name, pool in pools.items()
    ]


def backend_for(pools, options, **fields):
    """Make kvconn's backend for one KV pool, or for a dict of pools by name."""
    if not isinstance(pools, dict):
        pools = {"kv": pools}
    backend = create_backend("dynamic", pools["kv"], SELECTION | options, **fields)
    for name, pool in pools.items():
        backend.register_mem_host_pool_v2(pool, name)
    return backend


class Controller:
    """One process's pools and backend, which it calls as SGLang's cache controller would.

    `interface` is "plain", "v1" or "v2", for the three generations of calls.
    """

    def start(self, shapes, options):
        """`shapes` has the arguments of `make_pool` for each pool's name."""
        self.pools = {name: make_pool(*arguments) for name, arguments in shapes.items()}
        self.backend = backend_for(self.pools, options)

    def stop(self):
        self.backend.close()

    def digests(self):
        return {name: page_digests(pool) for name, pool in self.pools.items()}

    def save(self, interface, keys, pages):
        pool = self.pools["kv"]
        if interface == "plain":
            flat_pages = [pool.get_data_page(page * pool.page_size) for page in pages]
            return self.backend.batch_set(keys, flat_pages)
        if interface == "v1":
            return all(self.backend.batch_set_v1(keys, slots(pool, pages)))
        return self._move_all_pools(self.backend.batch_set_v2, keys, pages)

    def load(self, interface, keys, pages):
        pool = self.pools["kv"]
        assert self.backend.batch_exists([*keys, "absent", keys[0]]) == len(keys)
        if interface == "plain":
            targets = [pool.get_dummy_flat_data_page() for _ in keys]
            flat_pages = self.backend.batch_get(keys, targets)
            for page, flat in zip(pages, flat_pages, strict=True):
                pool.set_from_flat_data_page(page * pool.page_size, flat)
            return True
        if interface == "v1":
            return all(self.backend.batch_get_v1(keys, slots(pool, pages)))
        return self._move_all_pools(self.backend.batch_get_v2, keys, pages)

    def _move_all_pools(self, call, keys, pages):
        results = call(transfers(self.pools, keys, pages))
        return results == {name: [True] * len(keys) for name in self.pools}

"""A worker extension that makes vLLM measure only the GPU memory of its own process.

vLLM sizes its default cache from the whole device's free memory, so an engine that starts beside
others would count their allocations as its own. How the cache is allocated does not change.
"""

import weakref

import torch
from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache

_caches = weakref.WeakSet()
_device_memory_info = torch.accelerator.get_memory_info
_init_cache = ExtensibleKVCache.__init__


def _init_and_track_cache(self, *args, **kwargs):
    _init_cache(self, *args, **kwargs)
    _caches.add(self)


def _own_memory_info(device=None):
    _, total = _device_memory_info(device)
    used = torch.accelerator.memory_reserved(device)
    used += sum(cache.physical_bytes for cache in _caches)
    return total - used, total


ExtensibleKVCache.__init__ = _init_and_track_cache
torch.accelerator.get_memory_info = _own_memory_info


class Extension:
    """vLLM imports this module to find this class, and the import does the work."""

"""Stand-ins for what SGLang's CUDA wheel lacks on a CPU. None of them touches a storage backend.

Importing this module lets the rest of SGLang be imported. Run as a program, it is `sglang`, and the
server's other processes then import it as their main module.
"""

import importlib.util
import sys
import types

import torch


class AbsentKernels(types.ModuleType):
    """A module that has every function, but whose functions cannot be called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name}")

        return absent


def stand_in_for_compiled_libraries():
    """Satisfy SGLang's imports. A text model with torch's attention calls none of these."""
    if torch.version.cuda is None:  # With such a torch, torchvision cannot load its operators.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    if not importlib.util.find_spec("sgl_kernel"):
        sys.modules["sgl_kernel"] = AbsentKernels("sgl_kernel")


def copy_between_pools_with_torch():
    """Replace the CUDA calls with which the hierarchical cache pins and copies its pools."""
    from sglang.srt.mem_cache.pool_host import common, mha

    def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, dest in zip(src_layers, dst_layers, strict=True):
            dest[dst_indices] = source[src_indices]

    common._cuda_host_register = lambda *_: None
    mha.transfer_kv_direct = transfer_kv_direct


def attend_to_latents_with_torch():
    """Keep MLA on its latents, since torch's attention reads K and V only from the cache."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register("torch_native", handlers._dispatch_mla_subtype)


stand_in_for_compiled_libraries()
if __name__ in ("__main__", "__mp_main__"):
    copy_between_pools_with_torch()
if __name__ == "__mp_main__":
    attend_to_latents_with_torch()
if __name__ == "__main__":
    from sglang.cli.main import main

    main()

"""What SGLang's CUDA wheel lacks to serve on a CPU. None of it is on the way to a back end.

As a program, it is `sglang serve`. The server's other processes import it as their main module.
"""

import importlib.util
import sys
import types

import torch


def stand_in_for_compiled_libraries():
    """They are imported at start-up, and a text model with torch's attention calls none of them."""
    if torch.version.cuda is None:  # where PyPI's torchvision cannot load its operators
        for name in "nms", "qnms":
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    if not importlib.util.find_spec("sgl_kernel"):
        sys.modules["sgl_kernel"] = AbsentKernels("sgl_kernel")


class AbsentKernels(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name}")

        return absent


def copy_between_pools_with_torch():
    """The hierarchical cache has no CPU path: it pins with CUDA, and copies with a CUDA library."""
    from sglang.srt.mem_cache.pool_host import common, mha

    def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, dest in zip(src_layers, dst_layers, strict=True):
            dest[dst_indices] = source[src_indices]

    common._cuda_host_register = lambda *_: None
    mha.transfer_kv_direct = transfer_kv_direct


stand_in_for_compiled_libraries()
if __name__ in ("__main__", "__mp_main__"):
    copy_between_pools_with_torch()
if __name__ == "__main__":
    from sglang.cli.main import main

    main()

"""The worker for the model runners that need Triton: those of vLLM 0.32 and 0.33, and drafters'.

With TRITON_INTERPRET=1, Triton runs their kernels in Python. So these are the runners of a GPU.
"""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip (patches torch first)
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm.v1.sample.ops import topk_topp_sampler

topk_topp_sampler.HAS_TRITON = False  # The interpreter cannot run that kernel.
torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding: not needed
# Runner V1 samples with these two. It uses the second only if no request has a seed.
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.fused_gumbel_argmax = lambda logits, _: logits.softmax(-1).multinomial(1).flatten()


def store_with_boolean_mask(builder, pointers, value, mask, *args):
    """The interpreter makes integers of a mask with a scalar in it, and then refuses them."""
    return masked_store(builder, pointers, value, TensorHandle(mask.data != 0, mask.dtype), *args)


masked_store = InterpreterBuilder.create_masked_store
InterpreterBuilder.create_masked_store = store_with_boolean_mask


class ShimWorker(CPUWorker):
    """Naming this class makes every worker process import this module."""

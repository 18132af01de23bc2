"""Small seeded models of DeepSeek-V3.2, which has sparse MLA, and of DeepSeek-V4, in real vLLM.

vLLM's own classes make the layers, so the cache's specs, groups and layout are the real ones. What
computes with that cache depends on the variable KERNELS:

    "torch"  Stand-ins in plain torch, which run on any device and under CUDA graphs. They compute
             in float64, so that a result does not depend on how a prompt is batched or cut.
    "vllm"   vLLM's own kernels for Hopper, except for those that need DeepGEMM, CuTe or TileLang.

    engines.py    starts the engines and judges their answers, in the test's process.
    worker.py     is the worker extension, which installs the rest.
    models.py     seeds the weights, and replaces the parts of the models that use no cache.
    attention.py  has the stand-ins for attention, the indexer and the compressor.
    pages.py      reads and writes the bytes of each cache.
    layouts.py    compares those bytes with what vLLM's kernels write.
    hopper.py     lets vLLM's kernels run on a GPU that has neither DeepGEMM nor CuTe.
"""

KERNELS = "KVCONN_TESTS_KERNELS"

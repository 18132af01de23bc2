"""vLLM's own kernels for DeepSeek on a Hopper GPU, without DeepGEMM and CuTe.

Those kernels write every cache, and FlashMLA attends. Only the indexer's ranking is a stand-in. It
reads the keys that the kernels wrote.
"""

import sys
from types import ModuleType

import torch
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models.deepseek_v4.common.ops import fused_compress_quant_cache
from vllm.models.deepseek_v32 import attention as v32_layers
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping

from tests.helpers.vllm.deepseek.attention import best_rows, has_cache
from tests.helpers.vllm.deepseek.models import replace, use_builder
from tests.helpers.vllm.deepseek.pages import INDEX_KEY, MetadataBuilder, Pages


class IndexerBuilder(MetadataBuilder):
    """Also gives V4's compressor the slots of the keys that it writes."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._slots = torch.empty(tokens, dtype=torch.int64, device=self.device)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        metadata = super().build(common_prefix_len, common)
        spec = self.kv_cache_spec
        if spec.tokens_per_state > 1:
            metadata.slot_mapping = get_compressed_slot_mapping(
                common.num_actual_tokens,
                common.slot_mapping,
                common.query_start_loc,
                common.seq_lens,
                common.block_table_tensor,
                int(spec.num_states),
                spec.tokens_per_state,
                out=self._slots,
            )
        return metadata


def _rank(name, cache, queries, head_weights, output, ratio):
    """The kernel that quantized the queries has put their scales into `head_weights`."""
    if has_cache():
        keys = Pages(name, cache, INDEX_KEY, len(queries), ratio)
        queries = queries.float().double()
        output[: len(queries)] = best_rows(keys, queries, head_weights, output.shape[1])


def _rank_v32(_hidden, name, cache, queries, _scales, _keys, head_weights, *settings, **_):
    _rank(name, cache, queries, head_weights, output=settings[-1], ratio=1)


def _rank_v4(self, _hidden, queries, _keys, head_weights):
    cache = self.k_cache
    output = self.topk_indices_buffer
    _rank(cache.prefix, cache.kv_cache, queries, head_weights, output, self.compress_ratio)


def _compress_with_triton(*, store_full_kv, store_full_fp8, **arguments):
    fused_compress_quant_cache.compress_norm_rope_store_triton(**arguments)


def _replace_module(name, **contents):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)


def install_vllm_kernels():
    use_builder(indexer.DeepseekV32IndexerBackend, IndexerBuilder)
    replace(v32_layers, "sparse_attn_indexer", _rank_v32)
    replace(SparseAttnIndexer, "forward", _rank_v4)
    # These two modules import CuTe. On other GPUs, vLLM uses Triton kernels in their place.
    _replace_module(
        "vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl",
        _SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL=_compress_with_triton,
    )
    _replace_module(
        "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl",
        is_fused_q_cutedsl_supported=lambda *_, **__: False,
        fused_q_cutedsl=None,
    )

"""vLLM's DeepSeek models with seeded weights, and with stand-ins for the kernels that are absent.

Each `install` function changes vLLM's modules in the worker's process, before the model is made.
"""

import zlib

import torch
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.models.deepseek_v4 import attention as v4_layers
from vllm.models.deepseek_v4.compressor import CompressorBackend
from vllm.models.deepseek_v4.nvidia import flashmla as v4_flashmla
from vllm.models.deepseek_v4.nvidia import model as v4_model
from vllm.models.deepseek_v4.nvidia import mtp as v4_mtp
from vllm.models.deepseek_v32 import attention as v32_layers
from vllm.models.deepseek_v32.nvidia import model as v32_model
from vllm.models.deepseek_v32.nvidia import mtp as v32_mtp
from vllm.v1.attention.backends.mla import flashmla_sparse, indexer

from tests.helpers.vllm.deepseek import attention
from tests.helpers.vllm.deepseek.attention import normalize, project
from tests.helpers.vllm.deepseek.pages import MetadataBuilder


def replace(owner, name, value):
    assert hasattr(owner, name), f"vLLM no longer has {name} in {owner}"
    setattr(owner, name, value)


def use_builder(backend, builder):
    replace(backend, "get_builder_cls", staticmethod(lambda: builder))


# What both choices of kernels share.


def _seeded(name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
    if name.endswith("compressor.norm.weight"):
        return torch.full_like(noise, 2)  # Else the window would drown the few compressed rows.
    if name.endswith("norm.weight"):
        return torch.ones_like(noise)
    if len(shape) == 1 or "embed_tokens" in name:
        return noise
    noise *= shape[1] ** -0.5
    # The drafter passes its token's embedding on, so the model accepts some of its drafts.
    if name.endswith(("eh_proj.weight", "e_proj.weight")):
        return torch.eye(*shape, device="cpu") + 0.1 * noise
    if name.endswith(("h_proj.weight", "down_proj.weight")):
        return 0.1 * noise
    return noise


def _load_seeded_weights(_loader, model, _model_config):
    for name, parameter in model.named_parameters():
        parameter.data.copy_(_seeded(name, parameter.shape))


class V4Layer(torch.nn.Module):
    """V4's attention and a dense MLP. Its hyper-connections and experts use no cache."""

    use_sequence_parallel = False

    def __init__(self, vllm_config, prefix, **buffers):
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.streams = config.hc_mult
        self.attn = v4_flashmla.DeepseekV4FlashMLAAttention(
            vllm_config, prefix=f"{prefix}.attn", **buffers
        )
        self.ffn = v4_model.DeepseekV4MLP(
            config.hidden_size, config.moe_intermediate_size, "silu", prefix=f"{prefix}.ffn"
        )

    def forward(self, x, positions, *_, **__):
        x = x[:, 0] if x.dim() == 3 else x
        x = x + self.attn(positions, normalize(x).to(x.dtype))
        x = x + self.ffn(normalize(x).to(x.dtype))
        return x[:, None].repeat(1, self.streams, 1), None, None, None


def install_common():
    replace(DummyModelLoader, "load_weights", _load_seeded_weights)
    replace(sparse_attn_indexer, "has_deep_gemm", lambda: True)  # Nothing will call it.
    for module in v4_model, v4_mtp:
        replace(module, "DeepseekV4DecoderLayer", V4Layer)
        replace(module, "mhc_post_tilelang", lambda x, *_: x)
        replace(module, "hc_head_fused_kernel_tilelang", lambda x, *_: x[:, 0].contiguous())
    replace(v4_model.DeepseekV4Model, "finalize_mhc_broadcast_weights", lambda _: None)


# Plain torch.


class _NoKernels(flashmla_sparse.FlashMLASparseImpl):
    """vLLM's layer asks this for the size of a row. The real constructor needs a GPU."""

    supports_dense_mha_prefill = False

    def __init__(self, **_):
        pass

    def process_weights_after_loading(self, _dtype):
        pass


def _rms_norm(norm, x, residual=None):
    if residual is None:
        return normalize(x, norm).to(x.dtype)
    total = x + residual
    return normalize(total, norm).to(x.dtype), total


def _normalize_drafter_inputs(embeddings, hidden):
    return normalize(embeddings).to(hidden.dtype), normalize(hidden).to(hidden.dtype)


def _v32_drafter_inputs(_positions, embeddings, hidden, *_):
    return torch.cat(_normalize_drafter_inputs(embeddings, hidden), -1)


def _v4_drafter_inputs(embeddings, _positions, hidden, *_):
    return _normalize_drafter_inputs(embeddings, hidden)


def _linear(_method, layer, x, bias=None):
    return project(layer, x).to(x.dtype)


def _logits(_method, layer, x, bias=None):
    return project(layer, x).float()  # In bfloat16, two tokens would often tie.


def _v32_drafter_projection(_plan, x, weight):
    return (x.double() @ weight.double().T).to(x.dtype)


def install_torch_kernels():
    replace(RMSNorm, "forward", _rms_norm)
    for method, apply in (UnquantizedLinearMethod, _linear), (UnquantizedEmbeddingMethod, _logits):
        replace(method, "apply", apply)
        replace(method, "process_weights_after_loading", lambda *_: None)
    for backend in (
        flashmla_sparse.FlashMLASparseBackend,
        indexer.DeepseekV32IndexerBackend,
        v4_flashmla.DeepseekV4FlashMLABackend,
        v4_flashmla.DeepseekSparseSWAFlashMLABackend,
        CompressorBackend,
    ):
        use_builder(backend, MetadataBuilder)

    replace(flashmla_sparse, "FlashMLASparseImpl", _NoKernels)
    replace(v32_layers.DeepseekV32Attention, "forward", attention.v32_attention)
    for module in v32_model, v32_mtp:
        replace(module, "has_full_vocab_on_rank", lambda _: False)  # Or a kernel would embed.
    replace(v32_mtp, "fused_eh_norm", _v32_drafter_inputs)
    replace(v32_mtp, "run_glm52_plan", _v32_drafter_projection)

    replace(v4_layers.DeepseekV4Attention, "forward", attention.v4_attention)
    replace(v4_flashmla, "compute_fp8_einsum_recipe", lambda: (None, None))
    replace(v4_mtp, "_FUSED_MTP_INPUT_RMSNORM_KERNEL", _v4_drafter_inputs)
    replace(v4_mtp, "_MTP_SHARED_HEAD_RMSNORM_KERNEL", lambda x, *_: normalize(x).to(x.dtype))

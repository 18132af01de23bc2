"""The shapes of the caches that the benchmarks move, and of the models that they run.

The parser of `kvconn bench` lists their names, so this module must not import torch.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Shape(NamedTuple):
    """The geometry of one rank's bf16 cache, and of a request's place in it."""

    layers: int
    heads: int
    width: int  # The values for each head and token: K and V together, or the MLA latent.
    block_size: int
    mla: bool = False
    scattered: bool = True  # The request's blocks are in random places, and not consecutive.
    block_outermost: bool = False  # All layers of a block are adjacent in memory.
    heads_first: bool = False  # A page is ordered by head and then by token.
    tp: int = 1  # The cache is that of the last of this many tensor-parallel ranks.
    shrink: int = 1  # The prompt is this many times shorter than --tokens.


_LLAMA_8B = Shape(layers=32, heads=8, width=256, block_size=64)
SHAPES = {
    "llama-8b": _LLAMA_8B,
    "llama-8b-consecutive": _LLAMA_8B._replace(scattered=False),
    "llama-8b-block-outer": _LLAMA_8B._replace(block_outermost=True),
    "llama-8b-short": _LLAMA_8B._replace(shrink=16),
    "llama-8b-block16": _LLAMA_8B._replace(block_size=16),
    "llama-70b-tp8": Shape(layers=80, heads=1, width=256, block_size=16),
    "deepseek-v3": Shape(layers=61, heads=1, width=576, block_size=64, mla=True),
}

# The caches of decoders that differ from a `llama-8b` prefiller, so that a copy has to convert.
CONVERSIONS = {
    "to TP 4": _LLAMA_8B._replace(heads=2, tp=4),
    "block 16": _LLAMA_8B._replace(block_size=16),
    "to HND": _LLAMA_8B._replace(heads_first=True),
    "all three": _LLAMA_8B._replace(heads=2, tp=4, block_size=16, heads_first=True),
}

# The configs of models that vLLM fills with random weights.
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 33792,
    "torch_dtype": "bfloat16",
}
# This one is small enough for a CPU.
TINY_LLAMA = LLAMA_8B | {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
    "torch_dtype": "float32",
}
# DeepSeek-V2-Lite's layers and MLA. One dense MLP stands for a token's eight active experts.
DEEPSEEK_V2_LITE = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "num_hidden_layers": 27,
    "first_k_dense_replace": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 102400,
    "max_position_embeddings": 33792,
    "torch_dtype": "bfloat16",
}


def kv_bytes_per_token(config: Mapping[str, Any]) -> int:
    """Return the size of one token's KV over all layers of such a model."""
    if "kv_lora_rank" in config:
        values = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    else:
        head_width = config["hidden_size"] // config["num_attention_heads"]
        values = 2 * config["num_key_value_heads"] * head_width
    value_bytes = 4 if config["torch_dtype"] == "float32" else 2
    return int(config["num_hidden_layers"] * values * value_bytes)

"""The shapes of cache that the benchmark moves."""

from typing import NamedTuple


class Shape(NamedTuple):
    layers: int
    heads: int
    width: int  # bf16 values for each head and token: K and V, or the latent
    block_size: int
    mla: bool = False
    scattered: bool = True
    block_outermost: bool = False
    heads_first: bool = False  # within a page
    tp: int = 1  # it is the last of so many ranks
    shrink: int = 1  # the prompt is this many times shorter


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
# Decoders that differ from a `llama-8b` prefiller.
CONVERSIONS = {
    "to TP 4": _LLAMA_8B._replace(heads=2, tp=4),
    "block 16": _LLAMA_8B._replace(block_size=16),
    "to HND": _LLAMA_8B._replace(heads_first=True),
    "all three": _LLAMA_8B._replace(heads=2, tp=4, block_size=16, heads_first=True),
}

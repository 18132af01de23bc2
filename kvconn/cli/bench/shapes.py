"""The shapes of cache that the benchmark moves.

The parser of `kvconn bench` lists their names, so this module must not import torch.
"""

from typing import NamedTuple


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

"""The bytes of DeepSeek's caches, as vLLM's kernels lay them out, and a step's access to them.

Nothing here waits for the device or makes a shape from data, so a CUDA graph can capture it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

FP8_MAX = 448
ROPE = 64  # This many values at the end of a row are rotated. A latent keeps them in bfloat16.


class Format(NamedTuple):
    """A page has the data of all its rows, and then the trailers of all its rows."""

    data_bytes: int
    trailer_bytes: int
    encode: Callable  # It turns rows into their data and their trailers.
    decode: Callable

    def split(self, cache):
        """Return views of a cache's data and of its trailers, each as [page, row, byte]."""
        rows = cache.shape[1]
        pages = cache.view(torch.uint8).view(len(cache), -1)
        data, trailers = pages.split([rows * self.data_bytes, rows * self.trailer_bytes], 1)
        return data.unflatten(1, (rows, -1)), trailers.unflatten(1, (rows, self.trailer_bytes))


def _bytes(values, dtype):
    return values.float().to(dtype).contiguous().view(torch.uint8)


def _values(raw, dtype):
    return raw.contiguous().view(dtype).float().double()


def _quantize(rows, tile):
    """Return the rows in fp8, and for each `tile` values the binary logarithm of their scale."""
    tiles = rows.unflatten(-1, (-1, tile))
    exponents = (tiles.abs().amax(-1).clamp(min=1e-4) / FP8_MAX).log2().ceil()
    scaled = tiles / exponents.exp2()[..., None]
    return _bytes(scaled.flatten(-2), torch.float8_e4m3fn), exponents


def _dequantize(raw, scales):
    tiles = _values(raw, torch.float8_e4m3fn).unflatten(-1, (scales.shape[-1], -1))
    return (tiles * scales[..., None]).flatten(-2)


def _encode_v32(rows):
    fp8, exponents = _quantize(rows[..., :-ROPE], tile=128)
    scales = _bytes(exponents.exp2(), torch.float32)
    data = torch.cat([fp8, scales, _bytes(rows[..., -ROPE:], torch.bfloat16)], -1)
    return data, data[..., :0]


def _decode_v32(data, _trailer):
    fp8, scales, rope = data.split([512, 16, 2 * ROPE], -1)
    latent = _dequantize(fp8, _values(scales, torch.float32))
    return torch.cat([latent, _values(rope, torch.bfloat16)], -1)


def _encode_v4(rows):
    fp8, exponents = _quantize(rows[..., :-ROPE], tile=64)
    data = torch.cat([fp8, _bytes(rows[..., -ROPE:], torch.bfloat16)], -1)
    return data, torch.nn.functional.pad(exponents + 127, (0, 1)).to(torch.uint8)


def _decode_v4(data, trailer):
    fp8, rope = data.split([448, 2 * ROPE], -1)
    latent = _dequantize(fp8, (trailer[..., :7].double() - 127).exp2())
    return torch.cat([latent, _values(rope, torch.bfloat16)], -1)


def _encode_index_key(rows):
    fp8, exponents = _quantize(rows, tile=128)
    return fp8, _bytes(exponents.exp2(), torch.float32)


def _decode_index_key(data, trailer):
    return _dequantize(data, _values(trailer, torch.float32))


def _encode_floats(rows):
    data = _bytes(rows, torch.float32)
    return data, data[..., :0]


def floats(width):
    """Return the format of a compressor's state."""
    return Format(4 * width, 0, _encode_floats, lambda data, _: _values(data, torch.float32))


V32_LATENT = Format(656, 0, _encode_v32, _decode_v32)  # vLLM calls both of these fp8_ds_mla.
V4_LATENT = Format(576, 8, _encode_v4, _decode_v4)
INDEX_KEY = Format(128, 4, _encode_index_key, _decode_index_key)


@dataclass
class Metadata:
    """One layer's view of a step. A graph can replay it, since vLLM reuses these tensors."""

    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor  # It is negative for a token that writes nothing.
    max_seq_len: int


class MetadataBuilder(AttentionMetadataBuilder):
    """Takes the place of a backend's own builder, which would call kernels."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common = common_attn_metadata
        longest = common.max_seq_len
        if self.device.type == "cuda":  # A graph must have the shapes of the longest request.
            longest = self.vllm_config.model_config.max_model_len
        return Metadata(
            common.query_start_loc[: common.num_reqs + 1],
            common.seq_lens[: common.num_reqs],
            common.block_table_tensor[: common.num_reqs],
            common.slot_mapping,
            longest,
        )


class Pages:
    """One layer's cache during a step of `count` tokens. A row stands for `ratio` tokens."""

    def __init__(self, name, cache, row_format, count, ratio=1):
        metadata = get_forward_context().attn_metadata[name]
        self._format = row_format
        self._ratio = ratio
        self._table = metadata.block_table.long()
        self._longest = metadata.max_seq_len
        self._page_rows = cache.shape[1]
        self._data, self._trailers = row_format.split(cache)

        tokens = torch.arange(count, device=cache.device)
        ends = metadata.query_starts[1:].long()
        self.request_count = len(ends)
        self.requests = (tokens[:, None] >= ends).sum(1).clamp(max=len(ends) - 1)
        positions = metadata.seq_lens[self.requests] - ends[self.requests] + tokens
        self.positions = positions.clamp(0, self._longest - 1)
        slots = metadata.slot_mapping[:count]
        has_slot = torch.nn.functional.pad(slots, (0, count - len(slots)), value=-1) >= 0
        self.ends_row = has_slot & ((self.positions + 1) % ratio == 0)

    def write(self, rows, tokens=slice(None)):
        """Write the row that each of `tokens` ends. Any other token writes to the null block."""
        pages, offsets = self._locate(self.requests[tokens], self.positions[tokens] // self._ratio)
        pages = pages * self.ends_row[tokens]
        self._data[pages, offsets], self._trailers[pages, offsets] = self._format.encode(rows)

    def read(self, requests, indices):
        pages, offsets = self._locate(requests, indices)
        rows = self._format.decode(self._data[pages, offsets], self._trailers[pages, offsets])
        return rows.nan_to_num(0, 0, 0)  # A row that is not in use may hold any bytes.

    def read_all(self):
        """Return the rows as [request, row, value], and which rows precede each token."""
        device = self._table.device
        indices = torch.arange(max(self._longest // self._ratio, 1), device=device)
        requests = torch.arange(self.request_count, device=device)
        complete_rows = (self.positions + 1) // self._ratio
        return self.read(requests[:, None], indices[None]), indices < complete_rows[:, None]

    def _locate(self, requests, indices):
        columns = (indices // self._page_rows).clamp(max=self._table.shape[1] - 1)
        return self._table[requests, columns].clamp(min=0), indices % self._page_rows

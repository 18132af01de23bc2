"""A comparison of the stand-ins' formats with what vLLM's own Triton kernels write."""

import torch
from torch.nn.functional import layer_norm
from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

from tests.helpers.vllm.deepseek.attention import normalize
from tests.helpers.vllm.deepseek.pages import INDEX_KEY, ROPE, V4_LATENT, V32_LATENT

PAGE_ROWS = 64
SLOTS = [0, 37, 64, 127]


def _empty_cache(row_format):
    row_bytes = row_format.data_bytes + row_format.trailer_bytes
    return torch.zeros(2, PAGE_ROWS, row_bytes, dtype=torch.uint8)


def _random_rows(width):
    """The values grow along a row, so that its tiles have different scales."""
    noise = torch.randn(
        len(SLOTS), width, generator=torch.Generator("cpu").manual_seed(0), device="cpu"
    )
    return (noise.to(torch.get_default_device()) * torch.linspace(0.1, 4, width)).bfloat16()


def _error(row_format, cache, rows):
    slots = torch.tensor(SLOTS)
    data, trailers = (
        part[slots // PAGE_ROWS, slots % PAGE_ROWS] for part in row_format.split(cache)
    )
    return float((row_format.decode(data, trailers) - rows).norm() / rows.double().norm())


def _v32_errors():
    latents = _empty_cache(V32_LATENT)
    keys = _empty_cache(INDEX_KEY)
    latent, rope, key = map(_random_rows, (512, ROPE, 128))
    no_rotation = torch.cat([torch.ones(1, ROPE // 2), torch.zeros(1, ROPE // 2)], 1)
    norm = torch.ones(512), 1e-6
    key_norm = torch.ones(128), torch.zeros(128), 1e-6
    fused_norm_rope(
        torch.zeros(len(SLOTS), dtype=torch.long),
        *(latent, *norm),  # This takes the query's place.
        *(latent, *norm),
        *(rope, no_rotation),
        *(key, *key_norm, no_rotation),
        torch.zeros(len(SLOTS), 128, dtype=torch.int32),
        slot_mapping=torch.tensor(SLOTS),
        indexer_k_cache=keys,
        mla_kv_cache=latents,
        mla_kv_cache_dtype="fp8_ds_mla",
    )
    return {
        "V3.2's latent": _error(V32_LATENT, latents, torch.cat([normalize(latent), rope], 1)),
        "index key": _error(INDEX_KEY, keys, layer_norm(key.double(), [128])),
    }


def _v4_error():
    latents = _empty_cache(V4_LATENT)
    latent = _random_rows(512)
    quantize_and_insert_k_cache(latent, latents.flatten(1), torch.tensor(SLOTS), PAGE_ROWS)
    return _error(V4_LATENT, latents, latent)


def reading_errors(device):
    """Return for each format the relative error of rows that a kernel wrote and a stand-in read."""
    with device:
        return _v32_errors() | {"V4's latent": _v4_error()}

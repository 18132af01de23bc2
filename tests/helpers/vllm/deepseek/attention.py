"""DeepSeek's sparse attention, its indexer and V4's compressor, in plain torch.

Each function takes vLLM's own module, for its weights and its cache. Whatever a token needs of
earlier tokens is read back from the cache, as the real kernels read it.
"""

import torch
from torch.nn.functional import layer_norm, pad
from vllm.forward_context import get_forward_context

from tests.helpers.vllm.deepseek.pages import INDEX_KEY, ROPE, V4_LATENT, V32_LATENT, Pages, floats


def project(layer, x):
    return x.double() @ layer.weight.double().T


def normalize(x, norm=None):
    x = x.double()
    x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return x if norm is None else x * norm.weight


def rotate(x, positions, rotary, direction=1):
    """Apply RoPE to the last values of `x`, which is [token, ..., value]."""
    cos_sin = rotary.cos_sin_cache[positions].double()
    cos, sin = cos_sin.view(len(x), *[1] * (x.dim() - 2), ROPE).chunk(2, -1)
    sin = sin * direction
    even, odd = x[..., -ROPE:].unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([x[..., :-ROPE], rotated.flatten(-2)], -1)


def has_cache():
    """Return False in the steps that vLLM runs only to measure its memory."""
    return isinstance(get_forward_context().attn_metadata, dict)


def _scores(queries, rows, requests):
    """Multiply each token's queries by its own request's rows, to give [token, head, row]."""
    tokens = torch.arange(len(queries), device=queries.device)
    return torch.einsum("thv,rnv->trhn", queries, rows)[tokens, requests]


def _attend(queries, rows, visible, requests):
    scores = _scores(queries, rows, requests).masked_fill(~visible[:, None], -1e300)
    is_own = requests[:, None] == torch.arange(len(rows), device=rows.device)
    weights = scores.softmax(-1)[:, None] * is_own[:, :, None, None]
    return torch.einsum("trhn,rnv->thv", weights, rows)


def best_rows(keys, queries, head_weights, count):
    """Return the `count` rows that the indexer ranks highest for each token, padded with -1."""
    rows, visible = keys.read_all()
    scores = _scores(queries, rows, keys.requests).relu()
    scores = (scores * head_weights[..., None]).sum(1).masked_fill(~visible, -torch.inf)
    best = scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
    best = best.masked_fill(~visible.gather(1, best), -1)
    return pad(best, (0, count - best.shape[1]), value=-1)


def _select(indexer, keys, low_rank_query, hidden, positions, rotary, row_count):
    """Return which of `row_count` rows the indexer lets each token see."""
    queries = project(indexer.wq_b, low_rank_query).unflatten(1, (indexer.n_head, -1))
    queries = rotate(queries, positions, rotary)
    best = best_rows(keys, queries, project(indexer.weights_proj, hidden), indexer.topk_tokens)
    return (best[..., None] == torch.arange(row_count, device=best.device)).any(1)


def v32_attention(self, positions, hidden_states):
    """Stand in for `DeepseekV32Attention.forward`."""
    if not has_cache():
        return torch.zeros_like(hidden_states)
    count = len(positions)
    rotary = self.rotary_emb
    widths = [self.q_lora_rank, self.kv_lora_rank, ROPE]
    query, latent, rope = project(self.fused_qkv_a_proj, hidden_states).split(widths, -1)
    query = normalize(query, self.q_a_layernorm)

    latents = Pages(self.layer_name, self.kv_cache, V32_LATENT, count)
    latent = torch.cat([normalize(latent, self.kv_a_layernorm), rope], -1)
    latents.write(rotate(latent, positions, rotary))
    indexer = self.indexer
    keys = Pages(indexer.k_cache.prefix, indexer.k_cache.kv_cache, INDEX_KEY, count)
    key = layer_norm(project(indexer.wk, hidden_states), [indexer.head_dim])
    keys.write(rotate(key, positions, rotary))

    rows, _ = latents.read_all()
    visible = _select(indexer, keys, query, hidden_states, positions, rotary, rows.shape[1])
    heads = project(self.q_b_proj, query).unflatten(1, (self.num_heads, -1))
    heads = rotate(heads, positions, rotary)
    absorbed = torch.einsum("thp,hpl->thl", heads[..., :-ROPE], self.W_UK_T.double())
    queries = torch.cat([absorbed, heads[..., -ROPE:]], -1) * self.scale
    mixed = _attend(queries, rows, visible, latents.requests)
    values = torch.einsum("thl,hlv->thv", mixed[..., :-ROPE], self.W_UV.double())
    return project(self.o_proj, values.flatten(1)).to(hidden_states.dtype)


def _compress(compressor, compressed, hidden, positions, rotary):
    """Add the step's tokens to a compressor's state, and write each row that they complete."""
    ratio = compressor.compress_ratio
    cache = compressor.state_cache
    state = Pages(cache.prefix, cache.kv_cache, floats(cache.state_dim), len(hidden))
    values, gates = project(compressor.fused_wkv_wgate, hidden).chunk(2, -1)
    state.write(torch.cat([values, gates + compressor.ape[positions % ratio]], -1))

    # Only these few tokens can end a row. `write` leaves out those of them that do not.
    most = min(len(hidden), len(hidden) // ratio + state.request_count)
    tokens = compressed.ends_row.int().topk(most).indices
    window = torch.arange(1 - cache.sliding_window, 1, device=hidden.device)
    sources = state.positions[tokens, None] + window
    rows = state.read(state.requests[tokens, None], sources.clamp(min=0))
    rows = rows.unflatten(-1, (2, compressor.coff, -1))
    # With overlap, a token has one half for its own row and one half for the next row.
    rows = torch.cat([rows[:, :-ratio, :, 0], rows[:, -ratio:, :, -1]], 1)
    values, gates = rows.unbind(2)
    weights = gates.masked_fill(sources[..., None] < 0, -torch.inf).softmax(1)
    row = normalize((values * weights).sum(1), compressor.norm)
    compressed.write(rotate(row, positions[tokens] // ratio * ratio, rotary), tokens)


def _compressed_rows(self, query, hidden, positions):
    """Update a V4 layer's compressed caches, and return their rows and which each token sees."""
    count = len(positions)
    ratio = self.compress_ratio
    rotary = self.rotary_emb
    latents = Pages(self.prefix, self.kv_cache, V4_LATENT, count, ratio)
    _compress(self.compressor, latents, hidden, positions, rotary)
    rows, visible = latents.read_all()
    indexer = self.indexer
    if indexer is None:
        return rows, visible
    keys = Pages(indexer.k_cache.prefix, indexer.k_cache.kv_cache, INDEX_KEY, count, ratio)
    _compress(indexer.compressor, keys, hidden, positions, rotary)
    return rows, _select(indexer, keys, query, hidden, positions, rotary, rows.shape[1])


def v4_attention(self, positions, hidden_states):
    """Stand in for `DeepseekV4Attention.forward`."""
    if not has_cache():
        return torch.zeros_like(hidden_states)
    rotary = self.rotary_emb
    widths = [self.q_lora_rank, self.head_dim]
    query, latent = project(self.fused_wqa_wkv, hidden_states).split(widths, -1)
    query = normalize(query, self.q_norm)

    cache = self.swa_cache_layer
    window = Pages(cache.prefix, cache.kv_cache, V4_LATENT, len(positions))
    window.write(rotate(normalize(latent, self.kv_norm), positions, rotary))
    rows, visible = window.read_all()
    ages = window.positions[:, None] - torch.arange(rows.shape[1], device=rows.device)
    visible = visible & (ages < self.window_size)
    if self.compressor is not None:
        more_rows, more_visible = _compressed_rows(self, query, hidden_states, positions)
        rows = torch.cat([rows, more_rows], 1)
        visible = torch.cat([visible, more_visible], 1)

    heads = normalize(project(self.wq_b, query).unflatten(1, (self.n_heads, -1)))
    queries = rotate(heads, positions, rotary) * self.scale
    mixed = rotate(_attend(queries, rows, visible, window.requests), positions, rotary, -1)
    groups = mixed.flatten(1).unflatten(1, (self.n_groups, -1))
    weight = self.wo_a.weight.double().unflatten(0, (self.n_groups, -1))
    low_rank = torch.einsum("tgv,grv->tgr", groups, weight)
    return project(self.wo_b, low_rank.flatten(1)).to(hidden_states.dtype)

"""Plain-torch stand-ins for the compiled ops the standalone CPU runner calls."""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip (patches torch first)
import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

from cpushim import mamba


def stand_in(fn):
    assert hasattr(_cpu_ops, fn.__name__), f"vLLM no longer has {fn.__name__}"
    setattr(_cpu_ops, fn.__name__, fn)


def spans(states, bounds):
    """(row in the batch, request state index, first token, end token)."""
    b = bounds.tolist()
    return [(i, s, b[i], b[i + 1]) for i, s in enumerate(states.tolist()) if s >= 0]


@stand_in
def gather_block_table_cpu(src, dst, states, counts, _rows):
    for i, s in enumerate(states.tolist()):
        dst[i, : counts[s]] = src[s, : counts[s]]


@stand_in
def compute_slot_mapping_cpu(table, out, states, bounds, pos, n, enabled, pad):
    out.fill_(pad)
    for _, s, lo, hi in spans(states, bounds) if enabled else ():
        out[lo:hi] = table[s, pos[lo:hi] // n].long() * n + pos[lo:hi] % n


@stand_in
def prepare_prefill_inputs_cpu(ids, lookahead, states, bounds, tokens, prefill_len, done):
    for _, s, lo, hi in spans(states, bounds):
        start = int(done[s])
        end = int(done[s]) + hi - lo
        if start < prefill_len[s]:
            ids[lo:hi] = tokens[s, start:end]
            lookahead[0, s] = tokens[s, end] if end < prefill_len[s] else 0


@stand_in
def prepare_pos_seq_lens_cpu(states, bounds, done, pos, seq_lens):
    seq_lens.zero_()
    for i, s, lo, hi in spans(states, bounds):
        seq_lens[i] = done[s] + hi - lo
        pos[lo:hi] = torch.arange(hi - lo) + done[s]


@stand_in
def combine_sampled_and_draft_tokens_cpu(
    ids, states, last, bounds, seq_lens, prefill_len, drafts, *_
):
    assert drafts.shape[1] == 0, "cpushim: no speculative decoding"
    for i, s, _lo, hi in spans(states, bounds):
        if seq_lens[i] > prefill_len[s]:
            ids[hi - 1] = last[s, 0]
    return bounds[1 : len(states) + 1].long() - 1


@stand_in
def post_update_cpu(
    states, done, last, counts, sampled, n_sampled, n_rejected, bounds, tokens, total
):
    for i, s in enumerate(states.tolist()):
        if s < 0:
            continue
        for token in sampled[i, : n_sampled[i]].tolist():
            tokens[s, total[s]] = last[s, 0] = token
            total[s] += 1
            if counts is not None:
                counts[s, token] += 1
        done[s] += (0 if bounds is None else bounds[i + 1] - bounds[i]) - n_rejected[i]


@stand_in
def gumbel_sample_cpu(logits, states, temperature, seeds, pos, scale, *_):
    picks = logits.argmax(-1)
    for i, s in enumerate(states.tolist()):
        if s >= 0 and temperature[s] > 0:
            rng = torch.Generator().manual_seed((int(seeds[s]) * 1000003 + int(pos[i])) % 2**63)
            row = logits[i].float() / (temperature[s] if scale else 1)
            picks[i] = torch.multinomial(row.softmax(-1), 1, generator=rng)[0]
    return picks


@stand_in
def apply_logit_bias_cpu(
    logits,
    states,
    pos,
    n_allowed,
    allowed,
    n_bias,
    bias_ids,
    bias,
    min_lens,
    n_stop,
    _restore,
    stop_ids,
    _,
):
    for i, s in enumerate(states.tolist()):
        if s < 0:
            continue
        if n_allowed[s]:
            forbidden = torch.ones_like(logits[i], dtype=torch.bool)
            forbidden[allowed[s, : n_allowed[s]].long()] = False
            logits[i, forbidden] = -torch.inf
        logits[i, bias_ids[s, : n_bias[s]].long()] += bias[s, : n_bias[s]]
        if pos[i] + 1 < min_lens[s]:
            logits[i, stop_ids[s, : n_stop[s]].long()] = -torch.inf


@stand_in
def mla_decode_kvcache_cpu(out, query, cache, scale, tables, seq_lens):
    for i, length in enumerate(seq_lens.tolist()):
        used = tables[i, : -(-length // cache.shape[1])].long()
        latent = cache[used].flatten(0, 1)[:length].float()
        weights = (query[i].float() @ latent.T * scale).softmax(-1)
        out[i] = weights @ latent[:, : out.shape[-1]]


for op in mamba.OPS:
    stand_in(op)
causal_conv1d.causal_conv1d_update_cpu_vec = mamba.causal_conv1d_update_cpu_vec  # bound at import

torch.cpu._is_avx512_bf16_supported = lambda: False  # or a compiled convolution is chosen
torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding: not needed


class ShimWorker(CPUWorker):
    """Naming this class makes every worker process import this module."""

    def load_model(self, *args, **kwargs):
        from vllm.model_executor.layers.mamba.abstract import MambaBase
        from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
        from vllm.model_executor.models.qwen3_next import QwenNextMixtureOfExperts

        # The CPU's scan leaves no checkpoints.
        if hasattr(MambaMixer2, "get_cache_checkpoint_alignment"):
            MambaMixer2.get_cache_checkpoint_alignment = lambda _: None
        else:  # vLLM 0.34 asks for them in the layer's spec.
            MambaMixer2.get_kv_cache_spec = MambaBase.get_kv_cache_spec
        QwenNextMixtureOfExperts.set_moe_parameters = lambda _: None  # it would insist on experts
        super().load_model(*args, **kwargs)

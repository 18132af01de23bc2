"""Mamba-2's three compiled ops, a token at a time."""

import torch
from torch.nn.functional import silu, softplus


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, *_):
    slots = slots.flatten().long()
    window = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = window[..., 1:]
    out = (window * weight).sum(-1) + (0 if bias is None else bias)
    return silu(out) if activation else out


def mamba_chunk_scan_fwd_cpu(out, states, x, dt, a, b, c, d, z, bounds):
    assert z is None
    for state, lo, hi in zip(states, bounds.tolist(), bounds[1:].tolist(), strict=False):
        for t in range(lo, hi):
            out[t] = _advance(state, x[t], dt[t], a, b[t], c[t], d)


def selective_state_update_cpu(
    states, x, dt, a, b, c, d, z, dt_bias, soft, sources, dests, _null, out, *_
):
    assert z is None and soft
    for i, source in enumerate(sources.flatten().tolist()):
        state, step = states[source].clone(), softplus(dt[i, :, 0] + dt_bias[:, 0])
        out[i] = _advance(state, x[i], step, a[:, 0, 0], b[i], c[i], d[:, 0])
        states[source if dests is None else dests.flatten()[i]] = state


def _advance(state, x, dt, a, b, c, d):
    """`state` is [head, width, state], and `b` and `c` are [group, state]."""
    b, c = (t.repeat_interleave(len(x) // len(t), 0)[:, None] for t in (b, c))
    state.mul_((dt * a).exp()[:, None, None]).add_((dt[:, None] * x)[..., None] * b)
    return (state * c).sum(-1) + d[:, None] * x


OPS = causal_conv1d_update_cpu_vec, mamba_chunk_scan_fwd_cpu, selective_state_update_cpu

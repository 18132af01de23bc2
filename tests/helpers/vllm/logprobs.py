"""A worker extension that lets a CPU engine give logprobs with no compiled code."""

import torch

from kvconn.engines.vllm import compat


def next_tokens(count, starts, states, computed, tokens):
    found = torch.zeros(count, dtype=torch.long)
    for i, state in enumerate(states.tolist()):
        start, stop = starts[i : i + 2]
        found[start:stop] = tokens[state, computed[state] + 1 :][: stop - start]
    return found


if not compat.older_than("0.34"):  # The older versions run their Triton kernel.
    from vllm import _cpu_ops

    _cpu_ops.get_prompt_logprobs_token_ids_cpu = next_tokens
torch.compiler.set_stance("force_eager")


class Extension:
    """vLLM imports this module to find this class, and the import does the work."""

"""Fields of vLLM's objects that some supported version lacks, or has under another name."""

from collections.abc import Collection
from typing import Any

from kvconn.engines.vllm.compat.version import older_than


def hash_lookahead(config: Any) -> int:
    """Return how many of the tokens after a block go into vLLM's hash of that block."""
    return 0 if older_than("0.33") else config.num_hash_lookahead_tokens


def masked_token_ids(model_config: Any) -> list[int] | None:
    """Return the tokens that the engine never samples."""
    return None if older_than("0.35") else model_config.masked_token_ids


def has_vmm_cache(cache_config: Any) -> bool:
    """Return whether vLLM maps its cache through CUDA's virtual memory management."""
    return not older_than("0.34") and bool(cache_config.enable_extensible_kv_cache)


def state_alignment(mamba_spec: Any) -> int:
    """Return the multiple of bytes at which each tensor of a recurrent state starts in its page."""
    return 1 if older_than("0.34") else mamba_spec.state_alignment


def skips_external_kv(request: Any) -> bool:
    """Return whether no connector may load for a request, as with prompt logprobs."""
    if not older_than("0.34"):
        return request.skip_reading_external_kv
    # An older vLLM would load for prompt logprobs too, if their request may read the prefix cache.
    params = request.sampling_params
    scores_prompt = params is not None and (
        params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
    )
    return scores_prompt or request.skip_reading_prefix_cache


def stop_token_ids(sampling_params: Any) -> Collection[int]:
    """Return the tokens that end a request, apart from the end of the sequence."""
    if older_than("0.35"):
        return sampling_params.stop_token_ids or ()
    return sampling_params.stop_token_ids_set


def collects_stats(scheduler: Any) -> bool:
    return scheduler.log_stats if older_than("0.35") else scheduler.collect_stats

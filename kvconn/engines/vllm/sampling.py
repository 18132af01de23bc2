"""Everything that decides a request's first token, apart from the prompt's KV, as one digest.

A router changes a request on its way to the prefiller. The prefiller's token is the one that the
decoder would have sampled only if both digests are equal. Any parameter that is not listed here as
irrelevant is part of the digest, so a new one can only keep a token from being used.
"""

import hashlib
import json
from collections.abc import Mapping

from vllm.platforms import current_platform

from kvconn.engines.settings import as_plain_data
from kvconn.engines.vllm import compat

DIGEST_BYTES = 16
# With this key in `kv_transfer_params`, a proxy says that `min_tokens` stands for the client's.
SAMPLING_KEPT_KEY = "kvconn_sampling_kept"

# These say when generation stops and how the reply looks. The decoder applies its own.
_IRRELEVANT_PARAMETERS = """
n max_tokens min_tokens stop stop_token_ids ignore_eos repetition_detection _eos_token_id
_all_stop_token_ids _stop_token_ids_set flat_logprobs detokenize _detokenize_logprobs
skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind
stream_interval output_text_buffer_length skip_clone skip_reading_prefix_cache extra_args
"""
_IRRELEVANT = frozenset(_IRRELEVANT_PARAMETERS.split())
_IRRELEVANT_EXTRA_ARGS = {"kv_transfer_params", "ec_transfer_params", "session_id"}


def sampling_digest(config: compat.VllmConfig, request: compat.Request) -> bytes:
    """Return the digest of a request that has just arrived, or b"" if it cannot have one."""
    params = request.sampling_params
    if params is None:
        return b""
    model = config.model_config
    inputs: dict[str, object] = {
        "place": compat.place_in_call(request.request_id),
        "engine": [model.logprobs_mode, compat.masked_token_ids(model)],
    }
    for name in params.__struct_fields__:
        if name not in _IRRELEVANT:
            inputs[name] = getattr(params, name)
    for key, value in sorted((params.extra_args or {}).items()):
        if key not in _IRRELEVANT_EXTRA_ARGS:
            inputs[f"extra_args.{key}"] = value
    if params.min_tokens:  # Any number above 0 forbids the same first tokens.
        inputs["forbidden"] = params.all_stop_token_ids
    if is_seeded(request):  # What a seed draws depends on the sampler's code.
        inputs["sampler"] = [
            compat.installed(),
            current_platform.device_type,
            model.use_fp64_gumbel,
        ]
    if params.thinking_token_budget is not None:
        inputs["reasoning"] = config.reasoning_config
    grammar = request.structured_output_request
    if grammar:
        reasoning = [grammar.reasoning_ended, grammar.reasoning_parser_kwargs]
        inputs["grammar"] = [config.structured_outputs_config, reasoning]
    try:
        # The keys are not sorted, since a schema's order decides that of the reply.
        text = json.dumps(as_plain_data(inputs))
    except (ValueError, TypeError, RecursionError):
        return b""
    return hashlib.sha256(text.encode()).digest()[:DIGEST_BYTES]


def is_seeded(request: compat.Request) -> bool:
    """Return whether the request samples at random, and yet must give the same tokens each time."""
    params = request.sampling_params
    return params is not None and params.temperature > 0 and params.seed is not None


def is_unrepeatable(request: compat.Request) -> bool:
    """Return whether each run of the request draws its tokens anew."""
    params = request.sampling_params
    return params is not None and params.temperature > 0 and params.seed is None


def undo_routers_min_tokens(request: compat.Request, transfer: Mapping[str, object]) -> None:
    """Let a prefill sample a stop token, as the decoder's request most likely may.

    vllm-router sets `min_tokens` to 1 for the prefiller, whatever the client asked for. If the
    client did ask for a minimum, the digests differ afterwards.
    """
    params = request.sampling_params
    if params is None or transfer.get(SAMPLING_KEPT_KEY):
        return
    if params.min_tokens == 1 and params.max_tokens == 1:
        params.min_tokens = 0

"""What a vLLM engine's KV depends on: its model, and a request's inputs beside the tokens."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import msgpack
import torch
from vllm.transformers_utils.config import get_config

from kvconn.cache.identity import fingerprint, model_identity
from kvconn.config.options import Options
from kvconn.engines.hf_hub import local_folder
from kvconn.engines.vllm.adapters import adapter_identity, lasting_identity
from kvconn.engines.vllm.prompts import Prompt

log = logging.getLogger(__name__)


def engine_identity(config: Any) -> dict[str, str]:
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    fields = _config_as_given(model).to_dict()
    dtype = str(model.dtype).removeprefix("torch.")
    weights, name = _fingerprint(config, model), model.model_weights or model.model
    return model_identity(
        fields,
        weights or "unknown",
        weights_name=None if weights else f"{name}@{model.revision}",
        dtype=dtype,
        cache_dtype={"auto": dtype, "fp8": "fp8_e4m3"}.get(cache_dtype, cache_dtype),
        quantization=model.quantization,
        drafter=_drafter(config),
        windows_off=model.disable_sliding_window or None,
        runner=None if model.runner_type == "generate" else model.runner_type,
        image_processing=getattr(model.multimodal_config, "mm_processor_kwargs", None),
        adapted_modules=getattr(config.lora_config, "target_modules", None),
        # LongRoPE picks its factors by the engine's length limit.
        max_model_len=model.max_model_len if "longrope" in str(fields) else None,
    )


def lookahead(config: Any) -> int:
    """How many of the following tokens a drafter's KV depends on."""
    return int(max(config.num_prefill_lookahead_tokens, config.num_hash_lookahead_tokens))


def has_drafter(config: Any) -> bool:
    speculative = config.speculative_config
    return bool(
        speculative and "ngram" not in speculative.method and speculative.method != "suffix"
    )


def store_identity(
    identity: dict[str, str], config: Any, options: Options, version: str
) -> dict[str, str]:
    """Refuses a setting under which a key could mean other KV in another process."""
    model, images = config.model_config, config.model_config.multimodal_config
    if not model.is_prefix_caching_supported:
        raise ValueError("this model cannot reuse a prefix; remove kvconn's option store")
    if images and not (images.mm_processor_cache_gb or config.cache_config.enable_prefix_caching):
        raise ValueError(
            "kvconn's store needs vLLM to name images by their content: turn prefix caching on, "
            "or set --mm-processor-cache-gb above 0"
        )
    sent_later = config.load_config.load_format == "dummy" and config.weight_transfer_config
    if (sent_later or "weights_name" in identity) and not options.store_namespace:
        raise ValueError(
            "kvconn cannot fingerprint these weights, so a store could serve another version's "
            "KV. Set the option store_namespace to a name for exactly these weights."
        )
    return identity | {"vllm": ".".join(version.split(".")[:2])}  # it may change what a page holds


def prompt_tokens(request: Any) -> Sequence[int]:
    tokens: Sequence[int] = request.prompt_token_ids or [0] * request.num_prompt_tokens
    return tokens


def handed_off(prompt: Prompt, resets: int) -> tuple[Sequence[int], bytes]:
    """A ticket's tokens, and all else that vLLM's block hashes cover, free of any block size."""
    request, count = prompt.original, prompt.offered
    tokens, lora = prompt_tokens(request), request.lora_request
    context = _context(request, lora and adapter_identity(lora))
    return tokens[:count], _pack([context, _marks(request), str(resets), list(tokens[count:])])


def stored_inputs(
    request: Any, adapters_load_late: bool, shift: int = 0, count: int | None = None
) -> dict[str, Any] | None:
    """The same as arguments of a lookup, or None if the request must not use a store.

    Stored keys depend on these bytes. They are for `count` positions, each of which is named by
    the token `shift` after it.
    """
    lora = request.lora_request
    adapter = lora and lasting_identity(lora, adapters_load_late)
    if lora and not adapter:
        return None
    context, tokens = _context(request, adapter), prompt_tokens(request)
    if shift:
        context = _pack([context, list(tokens[:shift])])
    tokens = tokens[shift:][:count]
    marks = [(max(place - shift, 0), mark) for place, mark in _marks(request)]
    return {"tokens": tokens, "context": context, "marks": [m for m in marks if m[0] < len(tokens)]}


def _context(request: Any, adapter: str | None) -> bytes:
    embeds = request.prompt_embeds
    if embeds is not None:
        embeds = hashlib.sha256(embeds.contiguous().view(torch.uint8).numpy()).digest()
    return _pack([request.cache_salt or None, adapter, embeds, request.prompt_is_token_ids])


def _marks(request: Any) -> list[tuple[int, bytes]]:
    return [
        (item.mm_position.offset, _pack([item.identifier, item.mm_position.length]))
        for item in request.mm_features or ()
        if item.mm_position.length
    ]


def _pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return packed


def _config_as_given(model: Any) -> Any:
    """Read anew: models edit theirs as they load, which only an engine of one rank would see."""
    overrides = {} if callable(model.hf_overrides) else model.hf_overrides
    nested = {key: value for key, value in overrides.items() if isinstance(value, dict)}
    config = get_config(
        model.hf_config_path or model.model,
        model.trust_remote_code,
        model._hf_config_revision or model.revision,
        model.code_revision,
        model.config_format,
        hf_overrides_kw={key: overrides[key] for key in overrides.keys() - nested.keys()},
        hf_overrides_fn=model.hf_overrides if callable(model.hf_overrides) else None,
        token=model.hf_token,
    )
    model._apply_dict_overrides(config, nested)
    return config


def _drafter(config: Any) -> str | None:
    """Its layers are in the cache too."""
    if not has_drafter(config):
        return None
    speculative = config.speculative_config
    model = speculative.draft_model_config
    weights = model and (_fingerprint(config, model) or model.model)
    return f"{speculative.method}, lookahead {lookahead(config)}, {weights}"


def _fingerprint(config: Any, model: Any) -> str | None:
    load = config.load_config
    if load.load_format == "dummy":  # each rank draws its own shard
        return f"dummy, seed {model.seed}, TP {config.parallel_config.tensor_parallel_size}"
    name = model.model_weights or model.model
    try:
        return fingerprint(local_folder(name, model.revision, load.download_dir))
    except (OSError, ValueError) as error:
        log.warning(
            "kvconn: cannot fingerprint the weights (%s), so peers are matched by the name %r. "
            "Make sure that it means the same weights on every engine.",
            *(error, name),
        )
        return None

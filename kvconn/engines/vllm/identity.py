"""What a vLLM engine's KV depends on: its model, and a request's inputs beside the tokens."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgpack
import torch
from huggingface_hub import constants, try_to_load_from_cache

from kvconn.cache.identity import fingerprint, model_identity
from kvconn.engines.vllm.adapters import adapter_identity, lasting_identity
from kvconn.options import Options

log = logging.getLogger(__name__)


def engine_identity(config: Any) -> dict[str, str]:
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    fields = model.hf_config.to_dict()
    dtype = str(model.dtype).removeprefix("torch.")
    weights, name = _fingerprint(config), model.model_weights or model.model
    return model_identity(
        fields,
        weights or "unknown",
        weights_name=None if weights else f"{name}@{model.revision}",
        dtype=dtype,
        cache_dtype={"auto": dtype, "fp8": "fp8_e4m3"}.get(cache_dtype, cache_dtype),
        quantization=model.quantization,
        image_processing=getattr(model.multimodal_config, "mm_processor_kwargs", None),
        adapted_modules=getattr(config.lora_config, "target_modules", None),
        # LongRoPE picks its factors by the engine's length limit.
        max_model_len=model.max_model_len if "longrope" in str(fields) else None,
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


def request_context(request: Any, resets: int) -> bytes:
    """The inputs that vLLM's block hashes cover, in a form that no block size changes."""
    lora = request.lora_request
    return _pack([_context(request, lora and adapter_identity(lora)), _marks(request), str(resets)])


def stored_inputs(request: Any, adapters_load_late: bool) -> dict[str, Any] | None:
    """The same as arguments of a lookup, or None if the request must not use a store.

    Stored keys depend on these bytes.
    """
    lora = request.lora_request
    adapter = lora and lasting_identity(lora, adapters_load_late)
    if lora and not adapter:
        return None
    context = _context(request, adapter)
    return {"tokens": prompt_tokens(request), "context": context, "marks": _marks(request)}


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


def _fingerprint(config: Any) -> str | None:
    model, load = config.model_config, config.load_config
    if load.load_format == "dummy":  # each rank draws its own shard
        return f"dummy, seed {model.seed}, TP {config.parallel_config.tensor_parallel_size}"
    name = model.model_weights or model.model
    try:
        return fingerprint(_folder(name, model.revision, load.download_dir))
    except (OSError, ValueError) as error:
        log.warning(
            "kvconn: cannot fingerprint the weights (%s), so peers are matched by the name %r. "
            "Make sure that it means the same weights on every engine.",
            *(error, name),
        )
        return None


def _folder(name: str, revision: str | None, download_dir: str | None) -> Path:
    if Path(name).exists():
        return Path(name)
    # vLLM fetches only the files that it needs, so the snapshot is found by any one of them.
    for file in "model.safetensors.index.json", "model.safetensors", "config.json":
        found = try_to_load_from_cache(name, file, download_dir or constants.HF_HUB_CACHE, revision)
        if isinstance(found, str):
            return Path(found).parent
    raise ValueError("they are in no local folder")

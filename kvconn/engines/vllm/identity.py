"""What a vLLM engine's KV depends on: its model, and a request's inputs beside the tokens."""

import functools
import hashlib
import logging
import os
from pathlib import Path
from typing import Any

import msgpack
import torch
from huggingface_hub import constants, try_to_load_from_cache

from kvconn.cache.identity import fingerprint, model_identity

log = logging.getLogger(__name__)


def engine_identity(config: Any) -> dict[str, str]:
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    fields = model.hf_config.to_dict()
    dtype = str(model.dtype).removeprefix("torch.")
    return model_identity(
        fields,
        _weights(config),
        dtype=dtype,
        cache_dtype={"auto": dtype, "fp8": "fp8_e4m3"}.get(cache_dtype, cache_dtype),
        quantization=model.quantization,
        # LongRoPE picks its factors by the engine's length limit.
        max_model_len=model.max_model_len if "longrope" in str(fields) else None,
    )


def request_context(request: Any) -> bytes:
    """The inputs that vLLM's block hashes cover, in a form that no block size changes."""
    lora, embeds = request.lora_request, request.prompt_embeds
    if embeds is not None:
        embeds = hashlib.sha256(embeds.contiguous().view(torch.uint8).numpy()).digest()
    context: bytes = msgpack.packb(
        [
            request.cache_salt or None,
            lora and adapter_identity(lora),
            [
                (item.identifier, item.mm_position.offset, item.mm_position.length)
                for item in request.mm_features or ()
            ],
            embeds,
            request.prompt_is_token_ids,
        ],
        unicode_errors="surrogatepass",
    )
    return context


def _weights(config: Any) -> str:
    model, load = config.model_config, config.load_config
    if load.load_format == "dummy":
        return f"dummy, seed {model.seed}"
    name = model.model_weights or model.model
    try:
        return fingerprint(_folder(name, model.revision, load.download_dir))
    except (OSError, ValueError) as error:
        log.warning(
            "kvconn: cannot fingerprint the weights (%s), so peers are matched by the name %r. "
            "Make sure that it means the same weights on every engine.",
            *(error, name),
        )
        return f"{name}@{model.revision}"


def _folder(name: str, revision: str | None, download_dir: str | None) -> Path:
    if Path(name).exists():
        return Path(name)
    # vLLM fetches only the files that it needs, so the snapshot is found by any one of them.
    for file in "model.safetensors.index.json", "model.safetensors", "config.json":
        found = try_to_load_from_cache(name, file, download_dir or constants.HF_HUB_CACHE, revision)
        if isinstance(found, str):
            return Path(found).parent
    raise ValueError("they are in no local folder")


def adapter_identity(lora: Any) -> str:
    """An adapter's content, read at its first request. Once its files change it matches none,
    since there is no telling which version each worker holds."""
    path = os.path.expanduser(lora.lora_path)
    stamps, content = _first_seen(path, lora.lora_int_id)
    return content if stamps == _stamps(path) else os.urandom(16).hex()


@functools.lru_cache(4096)
def _first_seen(path: str, _load_id: int) -> tuple[set[tuple[int, int]], str]:
    stamps = _stamps(path)
    try:
        settings = (Path(path) / "adapter_config.json").read_bytes()
        return stamps, fingerprint(path) + hashlib.sha256(settings).hexdigest()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        log.warning("kvconn: cannot fingerprint the adapter %r, so it is matched by name", path)
        return stamps, path


def _stamps(path: str) -> set[tuple[int, int]]:
    try:
        found = [file.stat() for file in Path(path).glob("adapter_*")]
    except (OSError, ValueError):
        return set()
    return {(stat.st_size, stat.st_mtime_ns) for stat in found}

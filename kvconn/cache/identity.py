"""What makes two engines the same model: content, never a name or a path."""

import hashlib
import json
import os
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack

SAMPLE_BYTES = 4096
MAX_SAMPLES = 4096
MAX_HEADER_BYTES = 100 << 20

# These say where a model came from or how it is run, and change no KV.
INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "use_cache", "auto_map"}


def model_identity(config: Mapping[str, Any], weights: str, **extra: Any) -> dict[str, str]:
    """Flatten a model's config and its `fingerprint` into fields that a mismatch can name."""
    return dict(_flatten({"weights": weights, **extra, "config": config}, ""))


def difference(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str:
    """Name the first few fields that differ."""
    keys = [key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)]
    return "; ".join(
        f"{key} is {theirs.get(key, 'unset')} there and {ours.get(key, 'unset')} here"
        for key in keys[:3]
    )


def fingerprint(folder: str | os.PathLike[str]) -> str:
    """Hash samples of the weights in `folder`. Resharding safetensors does not change it."""
    digest = hashlib.sha256()
    if files := _safetensors(Path(folder)):
        tensors = sorted(tensor for file in files for tensor in _tensors(file))
        digest.update(repr([label for label, *_ in tensors]).encode())
        tensors.sort(key=lambda tensor: hashlib.sha256(tensor[0].encode()).digest())
        for _, file, start, stop in tensors[:MAX_SAMPLES]:
            digest.update(_sample(file, start, stop, 4))
    elif files := _other_weights(Path(folder)):
        for file in files:
            digest.update(_sample(file, 0, file.stat().st_size, MAX_SAMPLES // len(files) + 1))
    else:
        raise ValueError(f"{folder} holds no weights (*.safetensors, *.bin, *.pt, *.pth, *.gguf)")
    return digest.hexdigest()[:32]


def _flatten(fields: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if key in INCIDENTAL or value is None:
            continue
        if isinstance(value, Mapping) and len(value) <= 256:
            yield from _flatten(value, f"{prefix}{key}.")
            continue
        text = json.dumps(value, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
        yield f"{prefix}{key}", text if len(text) <= 64 else _short_hash(text)


def _short_hash(text: str) -> str:
    return "#" + hashlib.sha256(text.encode()).hexdigest()[:32]


def _safetensors(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.is_file():  # a folder may hold a second copy that the engine does not load
        names = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
        if names and all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    return list(folder.glob("*.safetensors"))


def _other_weights(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    files = (file for kind in ("bin", "pt", "pth", "gguf") for file in path.glob(f"*.{kind}"))
    return sorted(file for file in files if file.name != "training_args.bin")


def _tensors(file: Path) -> Iterator[tuple[str, Path, int, int]]:
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        if not 0 < size <= MAX_HEADER_BYTES:
            raise ValueError(f"{file} is not a safetensors file; download it again")
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, stop = (8 + size + offset for offset in entry["data_offsets"])
        yield f"{name} {entry['dtype']} {entry['shape']}", file, start, stop


def _sample(file: Path, start: int, stop: int, count: int) -> bytes:
    """`count` pieces spread from `start` to `stop`, or all of it if that is less."""
    with file.open("rb", buffering=0) as stream:
        if stop - start <= count * SAMPLE_BYTES:
            return os.pread(stream.fileno(), stop - start, start)
        step = (stop - start - SAMPLE_BYTES) // max(count - 1, 1)
        offsets = (start + i * step for i in range(count))
        return b"".join(os.pread(stream.fileno(), SAMPLE_BYTES, offset) for offset in offsets)


def pack_tokens(tokens: Sequence[int]) -> bytes:
    if isinstance(tokens, array) and tokens.typecode == "i":  # as vLLM keeps them
        return tokens.tobytes()
    try:
        return struct.Struct(f"{len(tokens)}i").pack(*tokens)
    except struct.error:
        raise ValueError("tokens must be a flat list of 32-bit integers") from None


def model_digest(model: Mapping[str, str]) -> bytes:
    if not (
        isinstance(model, Mapping)
        and model
        and all(isinstance(text, str) for item in model.items() for text in item)
    ):
        raise ValueError("a model's identity maps strings to strings; see kvconn.model_identity")
    return hashlib.sha256(msgpack.packb(sorted(model.items()))).digest()

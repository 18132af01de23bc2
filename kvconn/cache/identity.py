"""What makes two engines the same model: its content, and never its name or its path.

A model's *identity* maps the names of settings to their values, and includes a fingerprint of the
weights. Tickets and store keys hold its digest, so any change to how it is computed stops this
release from sharing KV with earlier ones.
"""

import hashlib
import json
import os
import re
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

SAMPLE_BYTES = 4096
SAMPLES_PER_TENSOR = 4
MAX_SAMPLES = 4096  # The most tensors that are sampled, or about the most samples of other files.
MAX_HEADER_BYTES = 100 << 20

MAX_NESTED_FIELDS = 256  # A larger mapping in a config becomes one field.
MAX_VALUE_LENGTH = 64  # A longer value is replaced by its hash.
MAX_DIFFERENCES = 3

# These keys say where a model came from or how it is run, and change no KV.
INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "use_cache", "auto_map"}

# Fields with this prefix matter only to prompts with images or other media. `model_digest` leaves
# them out, so that the keys of text stay as they were released, and `media_digest` covers them.
MEDIA = "media files."

LOG_LINE = "kvconn: identity"  # How the line begins in which an engine logs its identity.
_CREDENTIALS = re.compile(r'(?<=://)[^/]*(?=@)|(?<=\?)[^"]+')  # A URL's user, and its query.


def model_identity(config: Mapping[str, Any], weights: str, **extra: Any) -> dict[str, str]:
    """Flatten a model's config and its `fingerprint` into fields that a mismatch can name."""
    fields = {"weights": weights, **extra, "config": config}
    return dict(_flatten(fields, prefix=""))


def _flatten(fields: Mapping[str, object], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if key in INCIDENTAL or value is None:
            continue
        if isinstance(value, Mapping) and len(value) <= MAX_NESTED_FIELDS:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", as_short_text(value)


def as_short_text(value: object) -> str:
    """Return a value as a field of an identity holds it."""
    text = json.dumps(value, default=_as_json)
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    return "#" + hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_json(value: object) -> object:
    # The order of a set differs between processes.
    return sorted(value) if isinstance(value, set) else str(value)


def difference(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str:
    """Name the first few fields in which two identities differ.

    A model's config has many fields, so they come last, where they hide no other difference.
    """
    keys = [key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)]
    keys.sort(key=lambda key: key.startswith("config."))
    return "; ".join(
        f"{key} is {shown(theirs.get(key))} there and {shown(ours.get(key))} here"
        for key in keys[:MAX_DIFFERENCES]
    )


def shown(value: str | None) -> str:
    """Return a field's value for a message. Weights may be named by a URL with credentials."""
    if value is None:
        return "unset"
    return _CREDENTIALS.sub("***", value) if "://" in value else value


def model_digest(model: Mapping[str, str]) -> bytes:
    """Hash an identity, whatever the order of its fields."""
    if not _is_identity(model):
        raise ValueError("a model's identity maps strings to strings; see kvconn.model_identity")
    return _digest({key: value for key, value in model.items() if not key.startswith(MEDIA)})


def media_digest(model: Mapping[str, str]) -> bytes:
    """Hash the fields on which only the KV of media depends, or return b"" if there are none."""
    fields = {key: value for key, value in model.items() if key.startswith(MEDIA)}
    return _digest(fields) if fields else b""


def _digest(fields: Mapping[str, str]) -> bytes:
    return hashlib.sha256(msgpack.packb(sorted(fields.items()))).digest()


def _is_identity(model: object) -> bool:
    if not isinstance(model, Mapping) or not model:
        return False
    return all(isinstance(key, str) and isinstance(value, str) for key, value in model.items())


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """Return token ids as the 32-bit integers from which a prompt's hashes are made."""
    if isinstance(tokens, array) and tokens.typecode == "i":  # vLLM keeps them in this form.
        return tokens.tobytes()
    try:
        return struct.Struct(f"{len(tokens)}i").pack(*tokens)
    except struct.error:
        raise ValueError("tokens must be a flat list of 32-bit integers") from None


class _StoredTensor(NamedTuple):
    """A tensor in a safetensors file, and the offsets of its bytes."""

    label: str  # Its name, dtype and shape.
    file: Path
    start: int
    stop: int


def fingerprint(folder: str | os.PathLike[str]) -> str:
    """Hash samples of the weights in `folder`. Resharding safetensors does not change the hash."""
    path = Path(folder)
    if files := _safetensors_files(path):
        samples = _sample_tensors(files)
    elif files := _other_weight_files(path):
        samples = _sample_files(files)
    else:
        raise ValueError(f"{folder} holds no weights (*.safetensors, *.bin, *.pt, *.pth, *.gguf)")
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(sample)
    return digest.hexdigest()[:32]


def weight_files(folder: Path) -> list[Path]:
    """Return the files that `fingerprint` reads."""
    return _safetensors_files(folder) or _other_weight_files(folder)


def file_digest(file: Path) -> str:
    """Hash a file of up to 16 MiB, or that much of a larger one in samples."""
    size = file.stat().st_size
    samples = _read_samples(file, 0, size, MAX_SAMPLES)
    return hashlib.sha256(struct.pack("<Q", size) + samples).hexdigest()[:32]


def _safetensors_files(folder: Path) -> list[Path]:
    # The index is preferred, because a folder may hold a second copy that no engine loads.
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        weight_map = json.loads(index.read_bytes()).get("weight_map", {})
        files = [folder / name for name in set(weight_map.values())]
        if files and all(file.is_file() for file in files):
            return files
    return list(folder.glob("*.safetensors"))


def _other_weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    files = [file for suffix in ("bin", "pt", "pth", "gguf") for file in path.glob(f"*.{suffix}")]
    return sorted(file for file in files if file.name != "training_args.bin")


def _sample_tensors(files: Sequence[Path]) -> Iterator[bytes]:
    """Yield the labels of all tensors and then samples of them, whichever file holds each."""
    tensors = sorted(tensor for file in files for tensor in _read_header(file))
    yield repr([tensor.label for tensor in tensors]).encode()
    # In the order of their hashes, the tensors that are sampled spread over the whole model.
    tensors.sort(key=lambda tensor: hashlib.sha256(tensor.label.encode()).digest())
    for tensor in tensors[:MAX_SAMPLES]:
        yield _read_samples(tensor.file, tensor.start, tensor.stop, SAMPLES_PER_TENSOR)


def _sample_files(files: Sequence[Path]) -> Iterator[bytes]:
    samples_per_file = MAX_SAMPLES // len(files) + 1
    for file in files:
        yield _read_samples(file, 0, file.stat().st_size, samples_per_file)


def _read_header(file: Path) -> Iterator[_StoredTensor]:
    with file.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if not 0 < header_bytes <= MAX_HEADER_BYTES:
            raise ValueError(f"{file} is not a safetensors file; download it again")
        header = json.loads(stream.read(header_bytes))
    header.pop("__metadata__", None)
    data_start = 8 + header_bytes
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        label = f"{name} {entry['dtype']} {entry['shape']}"
        yield _StoredTensor(label, file, data_start + start, data_start + stop)


def _read_samples(file: Path, start: int, stop: int, count: int) -> bytes:
    """Read `count` samples spread from `start` to `stop`, or the whole range if that is less."""
    with file.open("rb", buffering=0) as stream:
        if stop - start <= count * SAMPLE_BYTES:
            return os.pread(stream.fileno(), stop - start, start)
        step = (stop - start - SAMPLE_BYTES) // max(count - 1, 1)
        offsets = [start + index * step for index in range(count)]
        return b"".join(os.pread(stream.fileno(), SAMPLE_BYTES, offset) for offset in offsets)

"""Which of the files beside a model's weights are part of its identity. Unknown means different.

A file counts by its content unless a pattern below matches its name, in lower case. Subfolders are
not read, since they hold other exports of the model, or the checkpoints of its training.
"""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from kvconn.cache.identity import MEDIA, as_short_text, file_digest, weight_files

MAX_FILES = 32  # More files than this become one field, which keeps an identity small.

# These are the patterns of the files that do not count, by the reason.
LEFT_OUT = {
    "The identity holds the config that the engine reads from them.": """
        config.json params.json hf_quant_config.json
    """,
    "They only say which file holds a tensor.": "*.index.json",
    "They are the same weights again, in another format or in other shards.": """
        model.safetensors model-*-of-*.safetensors consolidated*.safetensors consolidated*.pth
        consolidated*.pt pytorch_model*.bin tf_model* flax_model* rust_model.ot *.gguf *.onnx
        *.onnx_data *.tflite *.nemo *.mlmodel
    """,
    "They turn text into tokens, and a prompt is identified by its tokens.": """
        *token*.json *tokenizer*.model* *.tiktoken tiktoken.model spiece.model sentencepiece*
        vocab* tekken*.json normalizer.json chat_template* *.jinja
    """,
    "They act on the model's output, after its KV has been written.": """
        generation_config.json modules.json config_sentence_transformers.json sentence_*_config.json
    """,
    "They hold a drafter, whose every token the model verifies.": "mtp*.safetensors",
    "They are for people, or for tools other than an engine.": """
        .* readme* *license *licence license* licence* copying* notice* use_policy* usage_policy*
        modelfile dockerfile configuration.json *.cpp *.cu *.ttf *.whl
        *.md *.txt *.rst *.pdf *.html *.cff *.bib *.ipynb *.sh *.yaml *.yml *.csv *.jsonl
        *.png *.jpg *.jpeg *.gif *.svg *.webp *.mp3 *.mp4 *.wav
        *.log *.out *.lock *.sig *.chk *.md5 *.sha256 checksum.json sha256sums*
    """,
    "They are left over from a download or an edit.": "*.aria2 *.incomplete *.bak *.orig *~",
    "They hold Qwen-Omni's voices, for the part of the model that speaks.": "spk_dict.pt",
    "They are left over from training.": """
        training_args.* trainer_state.json args.json *_results.json optimizer.* scheduler.*
        scaler.pt rng_state*.pth events.out.tfevents.* latest zero_to_fp32.py
    """,
}
# These count only in an engine that runs the model's own code.
CODE = ("*.py",)
# These count only if config.json has no quantization_config, since engines prefer that.
QUANTIZER = ("quantize_config.json", "quant_config.json", "quantization_config.json")
# These count only for prompts with images or other media.
MEDIA_PROCESSOR = ("*processor_config.json", "*process*.py")


def file_fields(folder: Path, runs_code: bool, covered: Collection[str] = ()) -> dict[str, str]:
    """Return a field of an identity for each file that counts and is not in the fingerprint.

    `covered` names the files that the caller has described itself.
    """
    left_out = [pattern for patterns in LEFT_OUT.values() for pattern in patterns.split()]
    left_out += covered
    left_out += [pattern for pattern in MEDIA_PROCESSOR if pattern.endswith(".json")]
    if not runs_code:
        left_out += CODE
    if "quantization_config" in read_config(folder):
        left_out += QUANTIZER
    weights = set()
    with suppress(OSError, ValueError):  # `fingerprint` reports a damaged index.
        weights = set(weight_files(folder))
    others = [file for file in _files_in(folder) if file not in weights]
    return _describe("files.", [file for file in others if not _matches(file, left_out)])


def media_fields(folder: Path) -> dict[str, str]:
    """Return a field for each file that says how images and other media are processed."""
    return _describe(MEDIA, [file for file in _files_in(folder) if _matches(file, MEDIA_PROCESSOR)])


def has_own_code(folder: Path) -> bool:
    """Return whether the config names a class of the model's own, which transformers would run."""
    return any(name.startswith("AutoModel") for name in read_config(folder).get("auto_map") or ())


def read_config(folder: Path) -> dict[str, Any]:
    """Return what config.json holds, or nothing if the model has its config elsewhere."""
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError):
        return {}


def _files_in(folder: Path) -> list[Path]:
    """List the files that this process can read, since the engine can use no others."""
    if not folder.is_dir():  # The model is a single file.
        return []
    return [
        file for file in sorted(folder.iterdir()) if file.is_file() and os.access(file, os.R_OK)
    ]


def _matches(file: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(file.name.lower(), pattern) for pattern in patterns)


def _describe(prefix: str, files: Iterable[Path]) -> dict[str, str]:
    fields = {}
    for file in files:
        name = os.fsencode(file.name).decode(errors="backslashreplace")  # It may not be UTF-8.
        fields[prefix + name] = file_digest(file)
    if len(fields) > MAX_FILES:
        return {f"{prefix}all {len(fields)}": as_short_text(fields)}
    return fields

"""Import the Triton that scripts/setup installs beside an older vLLM, and speed its interpreter up.

With Triton, vLLM runs the GPU's model runner on a CPU, and that runner has drafters.
"""

import dataclasses
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(sys.prefix) / "vllm-0.33"))  # It comes last, so it gives only Triton.
interpreter = importlib.import_module("triton.runtime.interpreter")

_patch_language = interpreter._patch_lang
_patched_modules = set()


def _patch_language_once(kernel):
    """The interpreter would patch Triton's language for each call, and then restore it."""
    if kernel.__module__ not in _patched_modules:
        _patched_modules.add(kernel.__module__)
        _patch_language(kernel)
    return SimpleNamespace(restore=lambda: None)


interpreter._patch_lang = _patch_language_once
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

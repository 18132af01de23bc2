"""vLLM's whole configuration, as an engine would make it, for a model that never runs."""

import json
from unittest import mock

import torch
from safetensors.torch import save_file
from vllm.engine.arg_utils import EngineArgs

from tests.helpers.vllm.forks import inspect_models_here

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2}
LLAVA = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}


def write_model(folder, config=LLAMA, weights=1.0):
    """Write a config and, unless `weights` is None, one tensor with that value."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        save_file({"w": torch.full([9000], weights)}, folder / "model.safetensors")
    return folder


def engine_config(folder, **arguments):
    """Return the VllmConfig for the model in `folder`. `arguments` are vLLM's EngineArgs."""
    arguments = {"dtype": "bfloat16", "skip_tokenizer_init": True} | arguments
    inspect_models_here()
    with mock.patch.multiple(
        "vllm.platforms.current_platform",
        device_type="cpu",
        support_hybrid_kv_cache=lambda: True,
    ):
        return EngineArgs(str(folder), **arguments).create_engine_config()

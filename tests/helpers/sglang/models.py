"""A model's files and a server's arguments, as kvconn sees them from inside SGLang."""

import json

import torch
from safetensors.torch import save_file
from sglang.srt.runtime_context import get_context

from tests.helpers.sglang.pools import page_keys, slots

(KEY,) = page_keys(1)


def write_model(folder, seed=0, **config):
    """Write a model that has a single tensor, and return its path as a string."""
    folder.mkdir(exist_ok=True)
    weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(seed))
    save_file({"weight": weights}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1e4, **config}))
    return str(folder)


def in_server(**arguments):
    """Return a context in which backends take themselves to be in a server with these arguments."""
    return get_context().override_server_args(**arguments)


def save_page(backend, pool):
    """Save the pool's page 1 under KEY."""
    assert backend.batch_set_v1([KEY], slots(pool, [1])) == [True]

"""Where the model that an engine was given by name lies on this host."""

from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache

# Engines fetch only the files that they need, so a snapshot is found by any one of them.
MARKERS = "model.safetensors.index.json", "model.safetensors", "config.json", "adapter_config.json"


def local_folder(name: str, revision: str | None, download_dir: str | None) -> Path:
    if Path(name).exists():
        return Path(name)
    for file in MARKERS:
        found = try_to_load_from_cache(name, file, download_dir or constants.HF_HUB_CACHE, revision)
        if isinstance(found, str):
            return Path(found).parent
    raise ValueError("they are in no local folder")

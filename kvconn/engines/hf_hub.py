"""Finding a model's files on this host, from the name or path that an engine was given."""

from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache

# An engine downloads only the files that it needs, so any one of these identifies the snapshot.
SNAPSHOT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "config.json",
    "adapter_config.json",
)


def local_folder(name: str, revision: str | None, download_dir: str | None) -> Path:
    """Return `name` if it is a path, or else the model's folder in the Hugging Face cache.

    Nothing is downloaded. The ValueError's message is about the weights, which the caller names.
    """
    if Path(name).exists():
        return Path(name)
    cache_folder = download_dir or constants.HF_HUB_CACHE
    for file_name in SNAPSHOT_FILES:
        found = try_to_load_from_cache(name, file_name, cache_folder, revision)
        if isinstance(found, str):  # For a file that is known to be absent, it is a sentinel.
            return Path(found).parent
    raise ValueError("they are in no local folder")

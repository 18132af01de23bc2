"""The identity of a LoRA adapter.

Engines may know one adapter by different names and paths, so it is identified by its content. The
scheduler cannot see what the workers have loaded. It reads the files when an adapter is first
requested, as they do, and stops trusting what it read once the files change.

The scheduler's thread is the only caller, and what it has read is kept for the process's life.
"""

import functools
import hashlib
import logging
import os
import time
from pathlib import Path
from typing import NamedTuple

from kvconn.cache.identity import fingerprint
from kvconn.engines.vllm import compat

log = logging.getLogger(__name__)

_STARTED_NS = time.time_ns()

# The path that each adapter id had first. Workers keep that adapter, whatever path follows.
_first_paths: dict[int, str] = {}


class _FileVersion(NamedTuple):
    size: int
    changed_ns: int


class _Snapshot(NamedTuple):
    """An adapter's folder at the time when it was read."""

    files: frozenset[_FileVersion]
    content: str | None  # None if the files could not be read.


def adapter_identity(lora: compat.LoRARequest) -> str:
    """Identify an adapter for a direct hand-off: by its content, or else by its path.

    Once its files have changed, nobody can tell which version each worker holds. It then gets a
    random identity, which matches no other.
    """
    path = os.path.expanduser(lora.lora_path)
    _first_snapshot(path, None)  # For `adapter_store_identity`, which may be called much later.
    snapshot = _first_snapshot(path, lora.lora_int_id)
    if not _is_unchanged(lora, path, snapshot):
        return os.urandom(16).hex()
    return snapshot.content or path


def adapter_store_identity(lora: compat.LoRARequest, loads_late: bool) -> str | None:
    """Identify an adapter for a store, or return None on any doubt.

    A mistake in a store outlives the engine, so the rules are stricter than for a hand-off:

    - vLLM's own prefix cache knows an adapter by its path. So an adapter that has changed in place
      stays in doubt, even when it is loaded under a new id.
    - Unless adapters may be loaded late, the workers read them at start-up. So an adapter that is
      newer than the engine is in doubt.
    """
    path = os.path.expanduser(lora.lora_path)
    snapshot = _first_snapshot(path, None)
    old_enough = loads_late or _predates_engine(path, snapshot)
    if snapshot.content and old_enough and _is_unchanged(lora, path, snapshot):
        return snapshot.content
    _warn_not_stored(path)
    return None


def _is_unchanged(lora: compat.LoRARequest, path: str, snapshot: _Snapshot) -> bool:
    if lora.load_inplace:  # The workers replace the adapter that has this id.
        _first_paths[lora.lora_int_id] = lora.lora_path
    first_path = _first_paths.setdefault(lora.lora_int_id, lora.lora_path)
    return first_path == lora.lora_path and snapshot.files == _file_versions(path)


def _predates_engine(path: str, snapshot: _Snapshot) -> bool:
    times = [file.changed_ns for file in snapshot.files]
    times.append(_folder_changed_ns(path))
    return max(times) < _STARTED_NS


@functools.cache
def _folder_changed_ns(path: str) -> int:
    """Return when the folder, or a symbolic link on the way to it, was last replaced.

    A rename or a new link swaps one adapter for another and leaves the files' own times alone.
    """
    folder = Path(path).absolute()
    try:
        times = [folder.stat().st_ctime_ns]
        for step in (folder, *folder.parents):
            if step.is_symlink():
                times.append(step.lstat().st_ctime_ns)
    except (OSError, ValueError):
        return 0
    return max(times)


@functools.cache
def _first_snapshot(path: str, adapter_id: int | None) -> _Snapshot:
    """Read a folder once for each id that it is loaded under, and once for None, meaning any id."""
    files = _file_versions(path)
    try:
        settings = (Path(path) / "adapter_config.json").read_bytes()
        content = fingerprint(path) + hashlib.sha256(settings).hexdigest()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        if adapter_id is not None:
            log.warning("kvconn: cannot fingerprint the adapter %r, so it is matched by name", path)
        return _Snapshot(files, None)
    return _Snapshot(files, content)


def _file_versions(path: str) -> frozenset[_FileVersion]:
    try:
        stats = [file.stat() for file in Path(path).glob("adapter_*")]
    except (OSError, ValueError):
        return frozenset()
    return frozenset(_FileVersion(stat.st_size, stat.st_ctime_ns) for stat in stats)


@functools.lru_cache(4096)
def _warn_not_stored(path: str) -> None:
    log.warning(
        "kvconn: the adapter %r does not use the store, since it is in no local folder or has "
        "changed there. Give each version a folder of its own.",
        path,
    )

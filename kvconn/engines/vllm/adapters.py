"""A LoRA adapter's identity: its content, as far as the scheduler can know what workers hold."""

import functools
import hashlib
import logging
import os
import time
from pathlib import Path
from typing import Any

from kvconn.cache.identity import fingerprint

log = logging.getLogger(__name__)

Stamps = frozenset[tuple[int, int]]

_STARTED_NS = time.time_ns()
_first_paths: dict[int, str] = {}  # workers keep what an id first meant, whatever path it has later


def adapter_identity(lora: Any) -> str:
    """An adapter's content, read at its first request. Once its files change it matches none,
    since there is no telling which version each worker holds."""
    path = os.path.expanduser(lora.lora_path)
    _first_seen(path, None)  # for lasting_identity, which may be asked much later
    stamps, content = _first_seen(path, lora.lora_int_id)
    sure = _keeps_its_path(lora) and stamps == _stamps(path)
    return content or path if sure else os.urandom(16).hex()


def lasting_identity(lora: Any, loads_late: bool) -> str | None:
    """The same, or None on any doubt: a mistake in a store outlives the engine.

    vLLM's own cache knows an adapter by its path, so one that changed there stays in doubt under
    a new id. Unless adapters may be loaded late, one that is newer than the engine is too.
    """
    path = os.path.expanduser(lora.lora_path)
    stamps, content = _first_seen(path, None)
    old = loads_late or max([_moved_ns(path), *(changed for _, changed in stamps)]) < _STARTED_NS
    if content and old and _keeps_its_path(lora) and stamps == _stamps(path):
        return content
    _warn_once(path)
    return None


def _keeps_its_path(lora: Any) -> bool:
    if lora.load_inplace:
        _first_paths[lora.lora_int_id] = lora.lora_path
    return bool(_first_paths.setdefault(lora.lora_int_id, lora.lora_path) == lora.lora_path)


@functools.cache
def _moved_ns(path: str) -> int:
    """A rename or a new link swaps an adapter, and leaves its files' times alone."""
    folder = Path(path).absolute()
    try:
        links = filter(Path.is_symlink, (folder, *folder.parents))
        return max([folder.stat().st_ctime_ns, *(link.lstat().st_ctime_ns for link in links)])
    except (OSError, ValueError):
        return 0


@functools.lru_cache(4096)
def _warn_once(path: str) -> None:
    log.warning(
        "kvconn: the adapter %r does not use the store, since it is in no local folder or has "
        "changed there. Give each version a folder of its own.",
        path,
    )


@functools.cache
def _first_seen(path: str, _load_id: int | None) -> tuple[Stamps, str | None]:
    stamps = _stamps(path)
    try:
        settings = (Path(path) / "adapter_config.json").read_bytes()
        return stamps, fingerprint(path) + hashlib.sha256(settings).hexdigest()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        if _load_id is not None:
            log.warning("kvconn: cannot fingerprint the adapter %r, so it is matched by name", path)
        return stamps, None


def _stamps(path: str) -> Stamps:
    try:
        found = [file.stat() for file in Path(path).glob("adapter_*")]
    except (OSError, ValueError):
        return frozenset()
    return frozenset((stat.st_size, stat.st_ctime_ns) for stat in found)

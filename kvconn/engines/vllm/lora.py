"""The identity of a LoRA adapter.

Engines may know one adapter by different names and paths, so it is identified by its content. The
scheduler cannot see what the workers have loaded. It reads the files when an adapter is first
requested, as they do, and stops trusting what it read once the files change.

The files may be on a mount that hangs, so only the thread `kvconn-adapter` touches them.
"""

import hashlib
import os
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvconn.cache.identity import fingerprint
from kvconn.engines.hf_hub import local_folder
from kvconn.engines.vllm import compat
from kvconn.errors import Cause, Failure, TransferError, cause_of
from kvconn.executor import Executor

# The scheduler waits this long for the files. It does not wait again until that read has ended.
READ_SECONDS = 1.0
# An engine remembers this many pairs of a path and an id, and shares no further ones. It cannot
# forget an old one instead, because it would then take changed files for those that were loaded.
MAX_ADAPTERS = 1 << 15

_STARTED_NS = time.time_ns()


class Adapter(NamedTuple):
    """An adapter whose content is known."""

    content: str
    storable: bool


class _FileVersion(NamedTuple):
    size: int
    changed_ns: int


class _Snapshot(NamedTuple):
    """An adapter's folder at the time when it was read."""

    files: frozenset[_FileVersion]
    changed_ns: int  # When a file or the folder last changed.
    content: str | None  # None if the files could not be read.
    from_hub: bool


@dataclass(slots=True)
class _FirstUse:
    """An adapter's first request. The reading thread sets `snapshot`, and only once."""

    requested_ns: int
    snapshot: _Snapshot | None = None
    read_late: bool = False  # The scheduler went on, so the workers may have read the files first.

    def unchanged_snapshot(self, files: frozenset[_FileVersion]) -> _Snapshot | None:
        """Return the snapshot if the folder, which now has `files`, is as it was at this use."""
        snapshot = self.snapshot
        if snapshot is None or snapshot.files != files:
            return None
        if self.read_late and snapshot.changed_ns >= self.requested_ns:
            return None
        return snapshot


class Adapters:
    """What an engine has read of its adapters. The scheduler's thread owns it."""

    def __init__(self, loads_late: bool) -> None:
        self._loads_late = loads_late  # Whether adapters may be loaded while the engine runs.
        self._reader = Executor("kvconn-adapter")
        self._last_read: Future[frozenset[_FileVersion]] | None = None
        self._by_path_and_id: dict[tuple[str, int], _FirstUse] = {}
        self._by_path: dict[str, _FirstUse] = {}
        # The path that each id had first. Workers keep that adapter, whatever path follows. None
        # stands for a path that is in doubt, or that came too late to be remembered.
        self._paths: dict[int, str | None] = {}

    def close(self) -> None:
        self._reader.close()

    def identify(self, lora: compat.LoRARequest) -> Adapter:
        """Identify the adapter that the workers hold, or raise a TransferError with the doubt."""
        path = lora.lora_path
        with_this_id, with_any_id = self._remember(lora)
        files = self._read(path, with_this_id, with_any_id)
        snapshot = with_this_id.unchanged_snapshot(files)
        if snapshot is None or self._paths[lora.lora_int_id] != path:
            raise _doubt(f"the adapter {path!r} has changed; give each version a folder of its own")
        if snapshot.content is None:
            raise _doubt(f"kvconn cannot read the adapter {path!r}; put it in a local folder")
        return Adapter(snapshot.content, self._is_storable(with_any_id.unchanged_snapshot(files)))

    def note_loaded(self, lora: compat.LoRARequest) -> None:
        """Note a call that loads an adapter. If that replaces another, its id is now in doubt."""
        if self._paths.get(lora.lora_int_id, lora.lora_path) != lora.lora_path:
            self._paths[lora.lora_int_id] = None

    def _is_storable(self, first: _Snapshot | None) -> bool:
        """Judge an adapter by the first snapshot of its path, which is None if it has changed.

        A mistake in a store outlives the engine, so the rules are stricter than for a hand-off:

        - vLLM's own prefix cache knows an adapter by its path. So an adapter that has changed in
          place stays in doubt, even when it is loaded under a new id.
        - Unless adapters may be loaded late, the workers read them at start-up. So an adapter that
          is newer than the engine is in doubt.
        - Any process may point a name on the Hub at another revision in the local cache.
        """
        if first is None or first.from_hub:
            return False
        return self._loads_late or first.changed_ns < _STARTED_NS

    def _remember(self, lora: compat.LoRARequest) -> tuple[_FirstUse, _FirstUse]:
        """Return the first use of the adapter's path with its id, and the first with any id."""
        path = lora.lora_path
        adapter_id = lora.lora_int_id
        if (path, adapter_id) not in self._by_path_and_id:
            if len(self._by_path_and_id) >= MAX_ADAPTERS:
                if lora.load_inplace and adapter_id in self._paths:
                    self._paths[adapter_id] = None
                raise _doubt(f"this engine has seen {MAX_ADAPTERS} adapters; restart it")
            now = time.time_ns()
            self._by_path_and_id[path, adapter_id] = _FirstUse(now)
            self._by_path.setdefault(path, _FirstUse(now))
        # With `load_inplace`, the workers replace the adapter that has this id.
        if lora.load_inplace or adapter_id not in self._paths:
            self._paths[adapter_id] = path
        return self._by_path_and_id[path, adapter_id], self._by_path[path]

    def _read(self, path: str, *uses: _FirstUse) -> frozenset[_FileVersion]:
        """Return the folder's files, having given a snapshot to each use that lacked one."""
        failure = Failure(
            f"reading an adapter's files has taken over {READ_SECONDS:g} s; use a faster disk",
            Cause.TIMEOUT,
        )
        if self._last_read is None or self._last_read.done():
            self._last_read = self._reader.submit(_read_folder, path, uses)
            if wait([self._last_read], READ_SECONDS).done:
                error = self._last_read.exception()
                if error is None:
                    return self._last_read.result()
                failure = Failure.of(error)
        for use in uses:
            if use.snapshot is None:
                use.read_late = True
        raise failure.as_error()


def _doubt(message: str) -> TransferError:
    return TransferError(message, cause=Cause.OTHER_PROMPT)


def _read_folder(path: str, uses: tuple[_FirstUse, ...]) -> frozenset[_FileVersion]:
    path = os.path.expanduser(path)
    try:
        folder = local_folder(path, revision=None, download_dir=None)
    except (OSError, ValueError):
        folder = Path(path)
    unread = [use for use in uses if use.snapshot is None]
    if unread:
        snapshot = _take_snapshot(folder, from_hub=folder != Path(path))
        for use in unread:
            use.snapshot = snapshot
    return _file_versions(folder)


def _take_snapshot(folder: Path, from_hub: bool) -> _Snapshot:
    files = _file_versions(folder)
    try:
        settings = (folder / "adapter_config.json").read_bytes()
        content = fingerprint(folder) + hashlib.sha256(settings).hexdigest()
        times = [file.changed_ns for file in files]
        return _Snapshot(files, max(_folder_changed_ns(folder), *times), content, from_hub)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        if cause_of(error) is Cause.LOCAL_LIMIT:  # A later request may have more luck.
            raise
        return _Snapshot(files, 0, None, from_hub)


def _folder_changed_ns(folder: Path) -> int:
    """Return when the folder, or a symbolic link on the way to it, was last replaced.

    A rename or a new link swaps one adapter for another and leaves the files' own times alone.
    """
    folder = folder.absolute()
    times = [folder.stat().st_ctime_ns]
    for step in (folder, *folder.parents):
        if step.is_symlink():
            times.append(step.lstat().st_ctime_ns)
    return max(times)


def _file_versions(folder: Path) -> frozenset[_FileVersion]:
    try:
        stats = [file.stat() for file in folder.glob("adapter_*")]
    except (FileNotFoundError, ValueError):
        return frozenset()
    return frozenset(_FileVersion(stat.st_size, stat.st_ctime_ns) for stat in stats)

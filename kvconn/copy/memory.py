"""Allocating the host memory through which KV passes: rings, staging buffers and lease tables.

All of it is anonymous, so it vanishes with its last user, however that process ends.
"""

import fcntl
import mmap
import os
from contextlib import ExitStack, suppress

import numpy as np


def create_shared_memory(name: str, size: int, stack: ExitStack) -> int:
    """Return the file descriptor of memory that other processes can map. `stack` closes it."""
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    stack.callback(os.close, fd)
    # Touching a page that cannot be allocated, or that a peer has cut off, raises SIGBUS.
    # Committing every page now and sealing the size rules out both.
    os.posix_fallocate(fd, 0, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return fd


def create_private_memory(
    size: int, *, hide_from_forks: bool = False, prefault: bool = False
) -> mmap.mmap:
    """Map zeroed memory for this process alone, on huge pages where the kernel offers them.

    With `hide_from_forks`, a forked child does not inherit the memory, so a fork never turns its
    pages into copy-on-write ones. With `prefault`, every page is allocated now, and the first
    transfer does not pay for that. The memory is unmapped once no view of it is left.
    """
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hide_from_forks:
        _advise(memory, mmap.MADV_DONTFORK)
    _advise(memory, mmap.MADV_HUGEPAGE)
    if prefault:
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0
    return memory


def address_of(memory: mmap.mmap | memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def _advise(memory: mmap.mmap, advice: int) -> None:
    with suppress(OSError):  # Not every kernel or sandbox takes every kind of advice.
        memory.madvise(advice)

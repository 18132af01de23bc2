"""Anonymous shared memory, which vanishes with its last user however that one ends."""

import fcntl
import os
from contextlib import ExitStack


def create_shared_memory(name: str, size: int, stack: ExitStack) -> int:
    """A descriptor that `stack` will close."""
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    stack.callback(os.close, fd)
    # Committed and sealed now, so that neither side can meet SIGBUS later.
    os.posix_fallocate(fd, 0, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return fd

"""Real limits on threads, descriptors and memory, for code that a test runs in a child process."""

import multiprocessing
import os
import resource
from contextlib import contextmanager
from pathlib import Path

UNUSED_UID = 54321


def in_child(function, *args, seconds=120):
    """Run a module's function in a new process, and fail unless that process ends well."""
    child = multiprocessing.get_context("spawn").Process(target=function, args=args)
    child.start()
    child.join(seconds)
    child.kill()
    child.join()
    assert child.exitcode == 0


@contextmanager
def limited(kind, limit):
    """Lower one of this process's soft limits for a while."""
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(kind, (soft, hard))


@contextmanager
def no_more_threads():
    """Keep this process from starting threads. Root is exempt, so it becomes another user."""
    root = os.geteuid() == 0
    if root:
        os.setresuid(UNUSED_UID, UNUSED_UID, 0)
    try:
        with limited(resource.RLIMIT_NPROC, 0):
            yield
    finally:
        if root:
            os.setresuid(0, 0, 0)


@contextmanager
def spare_descriptors(count):
    """Use up all but `count` of this process's descriptors."""
    highest = max(int(name) for name in os.listdir("/proc/self/fd"))
    taken = []
    with limited(resource.RLIMIT_NOFILE, highest + count + 1):
        try:
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            for _ in range(count):
                os.close(taken.pop())
        try:
            yield
        finally:
            for fd in taken:
                os.close(fd)


def spare_memory(nbytes):
    """Let this process's address space grow by only `nbytes`."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return limited(resource.RLIMIT_AS, pages * resource.getpagesize() + nbytes)

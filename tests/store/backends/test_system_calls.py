"""The folder's own system calls, against those of `os`."""

import ctypes
import errno
import os
import sys
import threading

import pytest

from kvconn.store.backends.file import FileStore
from kvconn.store.backends.file.system_calls import SystemCalls


class WithoutStatx(ctypes.PyDLL):
    """The C library as glibc was before 2.28, and musl before 1.2.5."""

    def __getitem__(self, name):
        if name == "statx":
            raise AttributeError(name)
        return super().__getitem__(name)


class RefusingStatx(ctypes.PyDLL):
    """The C library in a sandbox that does not know statx."""

    def statx(self, *_):
        ctypes.set_errno(errno.EPERM)
        return -1


@pytest.fixture(params=[ctypes.PyDLL, ctypes.CDLL, WithoutStatx, RefusingStatx])
def system(request, monkeypatch):
    monkeypatch.setattr(ctypes, "PyDLL", request.param)
    return SystemCalls(keep_gil=request.param is not ctypes.CDLL)


def test_a_status_is_that_of_os(system, tmp_path):
    path = str(tmp_path / "é \udcff")
    assert system.status(path) is None
    fd = system.open(path, os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, 5 << 30)
    system.link(path, str(tmp_path / "other"))
    system.set_time_of(fd, 4_102_444_800_123_456_789)

    status = system.status(path)
    expected = os.stat(path)
    assert status == system.status_of(fd)
    assert (status.links, status.size) == (2, 5 << 30)
    assert status.inode == expected.st_ino
    assert status.modified_ns == expected.st_mtime_ns == 4_102_444_800_123_456_789
    assert not os.get_inheritable(fd)
    system.close(fd)


def test_files_of_two_file_systems_have_different_devices(system, tmpfs):
    assert system.status(str(tmpfs)).device == system.status(str(tmpfs.parent)).device
    assert system.status(str(tmpfs)).device != system.status("/proc").device


def test_the_start_of_a_file_is_written_and_read(system, tmp_path):
    fd = system.open(str(tmp_path / "file"), os.O_RDWR | os.O_CREAT)
    system.write_start(fd, b"old\0data")
    system.write_start(fd, b"new")
    assert system.read_start(fd, 100) == b"new\0data"
    assert system.read_start(fd, 2) == b"ne"
    system.close(fd)


def test_a_lock_lasts_until_its_file_is_closed(system, tmp_path):
    first, second = (system.open(str(tmp_path / "file"), os.O_RDWR | os.O_CREAT) for _ in range(2))
    assert system.try_lock(first)
    assert not system.try_lock(second)
    system.close(first)
    assert system.try_lock(second)
    system.close(second)


def test_no_call_follows_a_link_or_waits_for_a_fifo(system, tmp_path):
    target = tmp_path / "target"
    target.write_bytes(b"")
    link = tmp_path / "link"
    link.symlink_to(target)
    system.set_time(str(link), 5)
    assert target.stat().st_mtime_ns != 5
    assert system.status(str(link)).inode == link.lstat().st_ino
    with pytest.raises(OSError) as raised:
        system.open(str(link), os.O_RDONLY)
    assert raised.value.errno == errno.ELOOP

    os.mkfifo(tmp_path / "fifo")
    system.close(system.open(str(tmp_path / "fifo"), os.O_RDONLY))


def test_errors_have_the_classes_of_os(system, tmp_path):
    path = tmp_path / "file"
    with pytest.raises(FileNotFoundError):
        system.unlink(str(path))
    path.write_bytes(b"")
    with pytest.raises(FileExistsError):
        system.link(str(path), str(path))
    with pytest.raises(NotADirectoryError):
        system.status(f"{path}/below")


@pytest.mark.parametrize("may_expire", [True, False])
@pytest.mark.parametrize("on_tmpfs", [True, False])
def test_other_threads_run_during_a_search_unless_it_is_on_tmpfs(
    tmp_path, monkeypatch, on_tmpfs, may_expire
):
    monkeypatch.setattr("kvconn.store.backends.sweeper.Sweeper.start", lambda _: None)
    monkeypatch.setattr("kvconn.store.backends.file._is_tmpfs", lambda _: on_tmpfs)
    store = FileStore(str(tmp_path), limit=None, timeout=5)
    stored = os.urandom(32)
    store.put([stored], [memoryview(bytes(4096))], [0])
    if may_expire:
        (tmp_path / "kvconn-store/expiry").touch()
    keys = [stored, os.urandom(32)] * 10_000
    may_run = threading.Event()
    has_run = []
    other = threading.Thread(target=lambda: has_run.append(may_run.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # The other thread then runs only if this one gives the GIL up.
    try:
        may_run.set()
        assert store.find(keys, [0] * len(keys)) == [True, False] * 10_000
        assert bool(has_run) != on_tmpfs
    finally:
        sys.setswitchinterval(interval)
        other.join()

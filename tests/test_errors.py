"""The causes of errors that come from the operating system."""

import errno
import os

import pytest

from kvconn.errors import Cause, Failure, cause_of


def os_error(code):
    return OSError(code, os.strerror(code))


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (os_error(errno.EMFILE), "ulimit -n"),
        (os_error(errno.ENFILE), "fs.file-max"),
        (os_error(errno.ENOMEM), "memory limit"),
        (os_error(errno.ENOBUFS), "memory limit"),
        (MemoryError(), "memory limit"),
    ],
)
def test_a_local_limit_has_its_own_cause_and_names_the_fix(error, fix):
    failure = Failure.of(error)
    assert failure.cause == cause_of(error) == Cause.LOCAL_LIMIT
    assert fix in failure.message

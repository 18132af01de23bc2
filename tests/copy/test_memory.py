import os
from contextlib import ExitStack

import pytest

from kvconn.copy.memory import create_private_memory, create_shared_memory

SIZE = 1 << 16


@pytest.mark.parametrize("size", [SIZE // 2, 2 * SIZE])
def test_shared_memory_cannot_be_resized(size):
    with ExitStack() as stack:
        fd = create_shared_memory("test", SIZE, stack)
        with pytest.raises(PermissionError):
            os.ftruncate(fd, size)


@pytest.mark.parametrize("options", [{}, {"hide_from_forks": True, "prefault": True}])
def test_private_memory_is_zeroed_and_can_be_closed(options):
    with create_private_memory(SIZE, **options) as memory:
        assert memory[:] == bytes(SIZE)

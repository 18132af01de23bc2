import importlib.util
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

# tests/engines/test_sglang.py then runs them.
collect_ignore_glob = [] if importlib.util.find_spec("sglang") else ["test_*.py"]


@pytest.fixture
def attach(tmp_path):
    """Makes back ends with SGLang's factory. They share a store, by default in `tmp_path`."""
    from tests.helpers.sglang.pools import backend_for

    with ExitStack() as stack:

        def attach(pools, options=(), **fields):
            options = {"store": f"file://{tmp_path}", **dict(options)}
            return stack.enter_context(closing(backend_for(pools, options, **fields)))

        yield attach


@pytest.fixture(scope="module")
def tmpfs():
    """Where pages are read in place."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)

from contextlib import ExitStack

import pytest

from tests.stores.engines import Engine


@pytest.fixture
def start(tmp_path):
    """Makes engines that share a store, by default in `tmp_path`."""
    with ExitStack() as stack:

        def start(*geometries, **options):
            options = {
                "store": f"file://{tmp_path}",
                "backend": "store",
                "ring_size": "1MiB",
            } | options
            return stack.enter_context(Engine(geometries, **options))

        yield start

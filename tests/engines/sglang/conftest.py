"""Fixtures for the SGLang adapter's tests. This module must load without SGLang."""

from contextlib import ExitStack, closing

import pytest


@pytest.fixture
def attach(tmp_path):
    """Return a function that makes backends through SGLang's factory.

    They share one store, which is in `tmp_path` unless `options` name another.
    """
    from tests.helpers.sglang.pools import backend_for

    with ExitStack() as stack:

        def attach(pools, options=None, **fields):
            options = {"store": f"file://{tmp_path}"} | (options or {})
            return stack.enter_context(closing(backend_for(pools, options, **fields)))

        yield attach


@pytest.fixture
def pool():
    """Return a small MHA pool."""
    from tests.helpers.sglang.pools import make_pool

    return make_pool("mha")

import os
from contextlib import ExitStack

import pytest
import torch

from tests.helpers.store.engines import Engine


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_secret(tmp_path_factory):
    """Tests, and the processes that they start, leave the user's own secret alone."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    os.environ.pop("KVCONN_SECRET", None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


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

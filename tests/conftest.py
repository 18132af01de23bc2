"""Which tests run where, and the fixtures that several packages' tests use."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.helpers.store.aws import away_from_aws
from tests.helpers.store.engines import Engine

SLOW_MARKERS = {"slow", "engine", "network"}
# Each parameter of these fixtures starts processes of its own. A plain test parameter must not
# take one of the names, or its tests are spread over workers that each start the same processes.
COSTLY_FIXTURES = "pair", "fleet", "way"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that take long")


def pytest_configure(config):
    """Keep every test, and every process that one starts, away from AWS."""
    stack = ExitStack()
    stack.enter_context(away_from_aws())
    config.add_cleanup(stack.close)


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in its own hook.
def pytest_collection_modifyitems(config, items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        markers = {marker.name for marker in item.iter_markers()}
        if "gpu" in markers and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif config.getoption("quick") and markers & SLOW_MARKERS and "quick" not in markers:
            item.add_marker(pytest.mark.skip(reason="takes long; run scripts/test --all"))


def group_of(item):
    """Name the tests that share processes with `item`, which a parallel run keeps in one worker."""
    if "shared_pair" in item.fixturenames:
        return "shared_pair"
    indices = item.callspec.indices if hasattr(item, "callspec") else {}
    variants = [str(indices[name]) for name in COSTLY_FIXTURES if name in indices]
    return "-".join([item.module.__name__, *variants])


@pytest.fixture(scope="session", autouse=True)
def private_secret(tmp_path_factory):
    """Keep tests, and the processes that they start, away from the user's own secret."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    os.environ.pop("KVCONN_SECRET", None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def tmpfs():
    """Return a folder in memory. A store there can be pinned, or read and written in place."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def start(tmp_path):
    """Return a function that makes engines on the public API, with a store in `tmp_path`."""
    defaults = {"store": f"file://{tmp_path}", "backend": "store", "ring_size": "1MiB"}
    with ExitStack() as stack:

        def start(*geometries, **options):
            return stack.enter_context(Engine(geometries, **defaults | options))

        yield start

import importlib.util
from contextlib import ExitStack, closing

import pytest
import torch

# scripts/test installs vLLM. Without it, the rest of the suite still runs.
collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Makes engines without a model, which may share a store."""
    from tests.helpers.vllm.rig import Rig

    monkeypatch.setattr("kvconn.engines.vllm.connector.log_through_vllm", lambda: None)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)

        def start(kind, store=False, **options):
            if store:
                options |= {"store": f"file://{tmp_path}/store", "store_size": "1GiB"}
            return stack.enter_context(closing(Rig(kind, tmp_path, **options)))

        yield start

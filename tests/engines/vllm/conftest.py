import importlib.util
from contextlib import ExitStack, closing

import pytest
import torch

from tests.helpers.vllm.fleets import Fleet
from tests.helpers.vllm.servers import GPU


@pytest.fixture(scope="session", autouse=True)
def needs_vllm():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM, which scripts/test installs")


@pytest.fixture(scope="session")
def shared_fleet(tmp_path_factory):
    """A Llama with no store. Tests may add engines, which they stop themselves."""
    with Fleet(None, "llama", tmp_path_factory.mktemp("shared")) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def shared_pair(shared_fleet):
    """A prefiller and a decoder with default settings, for every test that leaves them working.

    Starting an engine takes far longer than most tests, so use these two wherever they will do.
    Under vLLM's default policy, a load that fails is an HTTP error.
    """
    flags = ["--no-skip-tokenizer-init"]
    if GPU:
        flags.append("--enable-sleep-mode")
    prefiller = shared_fleet.start("prefiller", "kv_producer", *flags)
    decoder = shared_fleet.start("decoder", "kv_consumer", *flags)
    return shared_fleet.pair(prefiller, decoder)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Return a function that makes engines without a model, which may share a store."""
    from vllm import envs

    from tests.helpers.vllm.rig import Rig

    monkeypatch.setattr("kvconn.engines.vllm.connector.log_through_vllm", lambda: None)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.callback(envs.disable_envs_cache)  # An engine core freezes vLLM's environment.

        def start(kind, store=False, rig_class=Rig, **options):
            if store:
                options |= {"store": f"file://{tmp_path}/store", "store_size": "1GiB"}
            # Tests count the loaded tokens, and a busy host can make any store seem slow.
            options.setdefault("store_skip_slow", False)
            return stack.enter_context(closing(rig_class(kind, tmp_path, **options)))

        yield start

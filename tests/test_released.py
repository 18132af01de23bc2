"""This kvconn beside the released one: programs, stores and hand-offs work across the two.

tests/engines/vllm/test_released.py does the same with real engines.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.helpers import ROOT, released
from tests.helpers.store.engines import contents
from tests.helpers.store.needs import need_cryptography
from tests.helpers.store.sealing import expiry_in

pytestmark = pytest.mark.network


class Peer:
    """tests/helpers/public_peer.py in a child process, under one version of kvconn."""

    def __init__(self, stack, version, device, block_size, options, prelude=""):
        program = ROOT / "tests/helpers/public_peer.py"
        code = f"{prelude}\nimport runpy; runpy.run_path({str(program)!r}, run_name='__main__')"
        # NCCL takes two ranks on one GPU only if they pass for two hosts.
        nccl = {"NCCL_HOSTID": version, "NCCL_SOCKET_IFNAME": "lo"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", code, device, str(block_size), json.dumps(options)],
            env=os.environ | released.environment(version) | nccl,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def has_loaded(self, library):
        return library in Path(f"/proc/{self._process.pid}/maps").read_text()

    def call(self, *method_and_args):
        print(json.dumps(method_and_args), file=self._process.stdin, flush=True)
        for line in self._process.stdout:  # NCCL may print lines of its own.
            if line.startswith("result "):
                return json.loads(line.removeprefix("result "))
        pytest.fail(f"the peer died in {method_and_args[0]}")


@pytest.fixture
def start_peers():
    """Return a function that starts a released peer and a new one, with different block sizes."""
    with ExitStack() as stack:

        def start(device="cpu", new_options=None, prelude="", **options):
            old = Peer(stack, "released", device, 16, options)
            new = Peer(stack, "new", device, 64, options | (new_options or {}), prelude)
            assert old.call("location") == str(released.FOLDER / "site/kvconn/__init__.py")
            assert new.call("location") == str(ROOT / "kvconn/__init__.py")
            return old, new

        yield start


@pytest.mark.parametrize(
    ("device", "options", "backend"),
    [
        pytest.param("cpu", {}, "shm-ring", id="ring"),
        pytest.param("cpu", {"backend": "tcp"}, "tcp", id="tcp"),
        pytest.param("cpu", {"backend": "tcp", "compress": True}, "tcp", id="compressed"),
        pytest.param("cuda", {}, "shm", id="gpu-ipc", marks=pytest.mark.gpu),
        pytest.param("cuda", {"map_gpu": False}, "shm-ring", id="gpu-ring", marks=pytest.mark.gpu),
        pytest.param("cuda", {"backend": "tcp"}, "tcp", id="gpu-tcp", marks=pytest.mark.gpu),
        pytest.param("cuda", {"backend": "nccl"}, "nccl", id="gpu-nccl", marks=pytest.mark.gpu),
    ],
)
def test_hand_offs_in_both_directions(start_peers, device, options, backend):
    old, new = start_peers(device, **options)
    # A later round meets open connections, and between GPUs it claims through the lease table.
    for seed, (prefiller, decoder) in enumerate([(old, new), (new, old)] * 5):
        ticket = prefiller.call("offer", seed)
        assert decoder.call("load", seed, ticket) == backend
        assert prefiller.call("ended") == ["request"]


def test_an_engine_that_encrypts_and_a_released_one_miss_with_the_reason(start_peers):
    old, new = start_peers(new_options={"encrypt": True})
    assert "the decoder's kvconn is too old" in old.call("why_missed", 0, new.call("offer", 0))
    assert "set only at the decoder" in new.call("why_missed", 1, old.call("offer", 1))


def test_hand_offs_with_a_new_engine_that_has_nixl(start_peers, monkeypatch):
    monkeypatch.setenv("UCX_MM_ERROR_HANDLING", "y")  # Shared memory then stands in for RDMA.
    has_rdma = "from kvconn.handoff.transports.nixl import devices\n"
    has_rdma += "devices.RdmaSupport.obstacle = None"
    old, new = start_peers(prelude=has_rdma, host="127.0.0.1")
    assert new.has_loaded("libplugin_UCX")
    for seed, (prefiller, decoder) in enumerate([(old, new), (new, old)]):
        assert decoder.call("load", seed, prefiller.call("offer", seed)) == "shm-ring"


@pytest.mark.parametrize("compress", [False, True])
def test_each_loads_what_the_other_stored(start_peers, device, compress, tmp_path):
    old, new = start_peers(device, store=f"file://{tmp_path}", compress=compress)
    for seed, (writer, reader) in enumerate([(old, new), (new, old)]):
        ticket = writer.call("save", seed)
        assert reader.call("load_stored", seed, ticket) == "store"


def test_a_released_engine_shares_entries_with_one_that_has_a_time_to_live(start_peers, tmp_path):
    old, new = start_peers(store=f"file://{tmp_path}", new_options={"store_ttl": "1h"})
    for seed, (writer, reader) in enumerate([(old, new), (new, old)]):
        ticket = writer.call("save", seed)
        assert reader.call("load_stored", seed, ticket) == "store"
    assert {bool(expiry_in(data)) for data in contents(tmp_path).values()} == {False, True}


def test_a_released_engine_and_its_repair_leave_sealed_entries_alone(start_peers, tmp_path):
    need_cryptography()
    store = f"file://{tmp_path}"
    old, new = start_peers(store=store, new_options={"encrypt": True})
    sealed_ticket = new.call("save", 0)
    sealed_entries = len(contents(tmp_path))
    plain_ticket = old.call("save", 0)
    assert "another prompt" in old.call("why_not_stored", 0, sealed_ticket)
    assert "the option encrypt" in new.call("why_not_stored", 0, plain_ticket)

    repair = [sys.executable, "-P", "-m", "kvconn", "store", "verify", store, "--repair", "--json"]
    output = subprocess.check_output(repair, env=os.environ | released.environment("released"))
    counts = json.loads(output)
    assert counts["unknown_format"] == sealed_entries > 0
    assert counts["deleted"] == 0
    assert old.call("load_stored", 0, plain_ticket) == "store"
    assert new.call("load_stored", 0, sealed_ticket) == "store"


def test_every_released_call_and_flag_still_exists(start_peers):
    old, new = start_peers()
    assert "store verify --repair" in old.call("flags")
    assert set(old.call("flags")) <= set(new.call("flags"))

    signatures = new.call("signatures")
    for name, released_parameters in old.call("signatures").items():
        if name in ("Grant", "Save"):  # Only kvconn makes these.
            continue
        parameters = signatures[name]
        assert [p for p in parameters if p in released_parameters] == released_parameters, name
        added = [p for p in parameters if p not in released_parameters]
        assert all(has_default or "VAR" in kind for _, kind, has_default in added), name
        positional = [p for p in released_parameters if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert parameters[: len(positional)] == positional, name


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("handoff.py", "133120 bytes arrived exactly"),
        ("store.py", "327680 bytes arrived exactly, over store"),
        ("round_trip.py", "every bit came back"),
    ],
)
def test_the_released_examples_run_on_the_new_code(example, expected):
    run = subprocess.run(
        [sys.executable, released.install() / "source/examples" / example],
        env=os.environ | released.environment("new"),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert expected in run.stdout

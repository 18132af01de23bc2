"""When nixl is chosen, what it listens on, and what it refuses."""

import ctypes
import importlib.metadata
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import kvconn
from kvconn.cli.child import Child
from kvconn.errors import Cause
from kvconn.handoff.transports import registry
from kvconn.handoff.transports.nixl import agent, devices
from kvconn.handoff.transports.nixl.devices import RdmaDevice, rdma_support
from kvconn.handoff.transports.nixl.reads import Reads
from kvconn.handoff.transports.nixl.staging import MIN_SLOTS
from tests.helpers.caches import Geometry
from tests.helpers.hosts import two_hosts
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import NIXL, allow_ucx_tcp, open_reader

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
TOKENS = 2000
BLOCKS = range(125)
HOST = {"host": "127.0.0.1"}
CLONE_NEWNS = 0x20000


@pytest.fixture
def port(tmp_path, monkeypatch):
    """List one active RDMA port, and return its folder. UCX's shared memory stands in for it."""
    port = tmp_path / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    (port / "link_layer").write_text("InfiniBand\n")
    (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
    monkeypatch.setattr(devices, "SYSFS", tmp_path)
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.setenv("UCX_MM_ERROR_HANDLING", "y")
    monkeypatch.delenv("UCX_TLS", raising=False)
    return port


def why_absent(**options):
    with Decoder(SHAPE, **options) as decoder:
        return decoder.connector.endpoint.absent["nixl"]


def hand_off(prefiller, decoder, name="p"):
    """Load over a new connection, and return the transport."""
    decoder.raw.zero_()
    decoder.expected.zero_()
    decoder.connector.suspend()
    decoder.connector.resume()
    result = decoder.load("d", prefiller.offer(name, TOKENS, BLOCKS), TOKENS, BLOCKS)
    decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
    assert result.error is None
    assert decoder.exact()
    return result.backend


def listening():
    connections = psutil.Process().net_connections("tcp")
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


def report_speeds(monkeypatch, **speeds):
    """Let the trials run, but decide their outcome. Return the transports as they are timed."""
    measure_speed = registry._measure_speed
    timed = []

    def report(reader, row_bytes):
        measure_speed(reader, row_bytes)
        timed.append(reader.transport)
        return speeds[reader.transport]

    monkeypatch.setattr(registry, "_measure_speed", report)
    return timed


def test_the_devices_are_listed(port):
    support = rdma_support()
    assert support.nixl_installed
    assert support.devices == [
        RdmaDevice("mlx5_0:1", "InfiniBand", "ACTIVE", "400 Gb/sec (4X NDR)")
    ]
    (port / "rate").unlink()
    assert rdma_support().devices[0].rate == "unknown"


def test_auto_says_why_it_does_not_even_load_nixl(port, monkeypatch):
    monkeypatch.setattr(agent, "load", lambda: pytest.fail("NIXL was loaded"))
    assert why_absent() == "host is not set"
    assert "ports is set" in why_absent(**HOST, ports="9000-9015")
    assert "cannot encrypt" in why_absent(**HOST, encrypt=True)
    for transports in "all", "rc,tcp", "^cuda_ipc":
        monkeypatch.setenv("UCX_TLS", transports)
        assert "UCX_TLS allows tcp" in why_absent(**HOST)
    monkeypatch.setattr(devices, "DEVICE_FILES", port / "missing")
    assert "no RDMA device can be opened" in why_absent(**HOST)
    (port / "state").write_text("1: DOWN\n")
    assert why_absent(**HOST) == "no RDMA device is active"
    monkeypatch.setattr(devices, "SYSFS", port / "missing")
    assert why_absent(**HOST) == "there is no RDMA device"


@pytest.mark.parametrize("backend", ["nixl", "nccl"])
def test_encrypt_passes_over_what_cannot_encrypt_or_refuses_it_if_forced(backend, device):
    with Decoder(SHAPE, device, **HOST, encrypt=True) as decoder:
        assert "it cannot encrypt" in decoder.connector.endpoint.absent[backend]
    with pytest.raises(ValueError, match=f"backend='{backend}': it cannot encrypt"):
        kvconn.Connector(decoder.cache, backend=backend, encrypt=True)


def test_without_nixl_auto_passes_it_over_and_forcing_it_names_the_extra(port, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl._bindings", None)
    monkeypatch.setattr(agent, "load", agent.load.__wrapped__)
    assert "the extra [nixl]" in why_absent(**HOST)
    with pytest.raises(ValueError, match=r"the extra \[nixl\]"):
        Decoder(SHAPE, **NIXL)


@pytest.mark.parametrize("version", ["0.10.1", "1.5.1.post2"])
def test_an_older_nixl_is_not_even_imported(version, port, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl._bindings", None)
    monkeypatch.setattr(agent, "load", agent.load.__wrapped__)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert f"NIXL {version} is older than 1.5.2" in why_absent(**HOST)


def test_a_nixl_whose_import_raises_anything_is_passed_over(port, monkeypatch, tmp_path):
    (tmp_path / "nixl.py").write_text("raise RuntimeError('it is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "nixl", "nixl._bindings":
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(agent, "load", agent.load.__wrapped__)
    assert "it is broken" in why_absent(**HOST)


@pytest.mark.slow
@pytest.mark.usefixtures("port")
def test_engines_whose_ucx_cannot_start_use_tcp(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "nonsense")
    with Prefiller([SHAPE], options=HOST) as prefiller, Decoder(SHAPE, **HOST) as decoder:
        prefiller.hide("shm")
        assert hand_off(prefiller, decoder) == "tcp"
        reason = decoder.connector.transports.choices[0].passed_over["nixl"]
    assert "could not start UCX" in reason
    assert "LD_PRELOAD" in reason


@pytest.mark.slow
@pytest.mark.usefixtures("port")
@pytest.mark.parametrize(("speed", "winner"), [(2.0, "nixl"), (0.5, "tcp")])
def test_auto_keeps_the_faster_and_times_a_peer_only_once(speed, winner, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    timed = report_speeds(monkeypatch, nixl=speed, tcp=1.0)
    before = listening()
    with Decoder(SHAPE, **HOST) as decoder:
        assert listening() == before  # With RDMA, UCX opens no port.
        with Prefiller([SHAPE], options=HOST) as prefiller:
            prefiller.hide("shm")
            assert [hand_off(prefiller, decoder, name) for name in "ab"] == [winner] * 2
    assert sorted(timed) == ["nixl", "tcp"]
    (line,) = caplog.messages
    assert ("not nixl: it moved 0.5 GB/s against 1" in line) == (winner == "tcp")


@pytest.mark.slow
@pytest.mark.usefixtures("port")
@pytest.mark.parametrize("why", ["wrong bytes", "out of staging"])
def test_auto_uses_tcp_however_fast_an_unsound_nixl_is(why, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    report_speeds(monkeypatch, nixl=2.0, tcp=1.0)
    if why == "wrong bytes":
        monkeypatch.setattr("kvconn.handoff.transports.nixl.staging.Staging.write", lambda *_: None)
    else:
        monkeypatch.setattr(Reads, "shortage", lambda reads: "it is out of staging")
    with Prefiller([SHAPE], options=HOST) as prefiller, Decoder(SHAPE, **HOST) as decoder:
        prefiller.hide("shm")
        assert hand_off(prefiller, decoder) == "tcp"
        assert why in decoder.connector.transports.choices[0].passed_over["nixl"]


@pytest.mark.slow
@pytest.mark.usefixtures("port")
def test_auto_reaches_more_prefillers_than_it_has_slots_if_no_rdma_read_ends(monkeypatch):
    """This is a fabric that drops every packet, and a decoder that meets all of them at once."""
    options = HOST | {"nixl_staging": "128KiB", "timeout": 60}
    count = MIN_SLOTS + 1
    all_connect = threading.Barrier(count)
    take_slot = Reads.take_slot

    def take_slot_last_once_the_others_are_abandoned(reads):
        if all_connect.wait(30) == 0:
            until(reads.shortage)
        return take_slot(reads)

    monkeypatch.setattr(agent.Agent, "has_ended", lambda agent, handle: False)
    monkeypatch.setattr(Reads, "take_slot", take_slot_last_once_the_others_are_abandoned)
    with ExitStack() as stack:
        prefillers = [
            stack.enter_context(Prefiller([SHAPE], options=options)) for _ in range(count)
        ]
        decoder = stack.enter_context(Decoder(SHAPE, **options))
        decoder.connector.transports._usable["nixl"].reads()._timeout = 0.2

        def connect(prefiller):
            prefiller.hide("shm")
            return open_reader(decoder, prefiller.connectors[0].endpoint).transport

        with ThreadPoolExecutor(count) as threads:
            assert list(threads.map(connect, prefillers)) == ["tcp"] * count


@pytest.mark.slow
def test_auto_uses_tcp_if_only_one_end_has_rdma(port):
    with Decoder(SHAPE, **HOST) as decoder:
        (port / "state").write_text("1: DOWN\n")
        with Prefiller([SHAPE], options=HOST) as prefiller:
            prefiller.hide("shm")
            assert hand_off(prefiller, decoder) == "tcp"
        (choice,) = decoder.connector.transports.choices
    assert choice.passed_over["nixl"] == "at the prefiller, no RDMA device is active"


@pytest.mark.slow
@pytest.mark.usefixtures("port")
def test_without_host_it_keeps_to_loopback_and_warns_of_nothing(caplog):
    before = listening()
    with Prefiller([SHAPE], options=NIXL) as prefiller, Decoder(SHAPE, **NIXL) as decoder:
        assert hand_off(prefiller, decoder) == "nixl"
        opened = listening() - before
    assert {address.ip for address in opened} == {"127.0.0.1"}
    assert len(opened) == 4  # Beside the prefiller's usual two, each agent has one.
    assert not caplog.messages


@pytest.mark.slow
def test_it_reads_over_tcp_only_if_ucx_is_told_to(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    with Prefiller([SHAPE], options=NIXL) as prefiller, Decoder(SHAPE, **NIXL) as decoder:
        result = decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0])
        assert "it needs RDMA and the option host at both ends" in result.error
        assert result.cause == Cause.NO_TRANSPORT
        assert decoder.exact()


def see_own_interfaces():
    """Mount /sys anew for this thread alone, since UCX finds a host's interfaces there."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "sysfs", "sysfs", "/sys"], check=True)


class RemotePrefiller(Prefiller):
    def __init__(self):
        see_own_interfaces()
        super().__init__([SHAPE], options=NIXL | {"host": "10.77.0.0/24", "ports": "9000-9002"})

    def listening(self):
        return {tuple(address) for address in listening()}


class RemoteDecoder(Decoder):
    def __init__(self):
        see_own_interfaces()
        super().__init__(SHAPE, **NIXL, host="10.77.0.0/24")

    def load_exactly(self, ticket):
        assert self.load("d", ticket, TOKENS, BLOCKS).error is None
        self.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
        assert self.exact()


@pytest.mark.slow
def test_between_hosts_over_tcp_it_keeps_to_host_and_ports_and_warns(monkeypatch, capfd):
    allow_ucx_tcp(monkeypatch)
    with two_hosts() as (there, here), ExitStack() as stack:
        with there.entered():
            prefiller = stack.enter_context(Child(RemotePrefiller))
        with here.entered():
            decoder = stack.enter_context(Child(RemoteDecoder))
        decoder.call("load_exactly", prefiller.call("offer", "p", TOKENS, BLOCKS))
        assert prefiller.call("listening") == {(there.address, port) for port in range(9000, 9003)}
    # The decoder has not set logging up, so it prints only warnings.
    assert "but UCX reads over TCP, which is slow" in capfd.readouterr().err

"""Hand-offs over the RDMA device of scripts/soft-roce. test_soft_roce.py runs these in its guest.

Importing torch takes half a minute there, so every engine is a fork of this process. It runs no
engine itself, since threads and UCX do not survive a fork.
"""

import json
import logging
import multiprocessing
import os
import signal
import time
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest

from kvconn import cli
from kvconn.cli import child
from kvconn.cli.child import Child
from kvconn.cli.doctor import checks
from kvconn.errors import Cause
from kvconn.handoff.transports.registry import TRIAL_BYTES
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller

HOST = "192.0.2.1"  # The address of the device.
COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
PACKET_BYTES = 1024  # RoCE's payload within Ethernet's 1,500 bytes.

SHAPE = Geometry(layers=("a", "b"), heads=4, widths=(128, 128), blocks=64)
TOKENS = 512
LOAD_BYTES = 2 << 20
SOURCE_BLOCKS = range(63, 0, -2)
FIRST_BLOCKS = range(0, 64, 2)
OTHER_BLOCKS = range(1, 64, 2)

# The guest is slow, so a healthy peer gets a long time. A load has eight chunks.
PATIENT = {"backend": "nixl", "host": HOST, "nixl_staging": "1MiB", "timeout": 60, "lease": "10m"}
TIMEOUT = 10  # A frozen peer costs the test this long.
MID_LOAD = 4  # The prefiller has announced this many chunks when a fault strikes.


@pytest.fixture(autouse=True)
def forked_engines(monkeypatch):
    monkeypatch.setattr(child, "CONTEXT", multiprocessing.get_context("fork"))
    monkeypatch.setattr(child, "EXIT_SECONDS", 0)  # A fork never sees its pipe close.
    monkeypatch.setattr(checks, "CHECKS", {name: checks.CHECKS[name] for name in ("rdma", "nixl")})
    # UCX would otherwise notice that the engines share a machine, and leave the device unused.
    monkeypatch.setenv("UCX_SHM_DEVICES", "")


class LoggedDecoder(Decoder):
    """A decoder that keeps its log, and checks its own cache."""

    def __init__(self, options):
        self._handler = BufferingHandler(capacity=1000)
        logging.getLogger("kvconn").addHandler(self._handler)
        logging.getLogger("kvconn").setLevel(logging.INFO)
        super().__init__(SHAPE, **options)
        _, self._source = SHAPE.build(seed=0)

    def log(self):
        return "\n".join(record.getMessage() for record in self._handler.buffer)

    def begin_load(self, ticket, blocks):
        self.start(self.claim("load", ticket, TOKENS, blocks))

    def end_load(self, blocks):
        """Return the result. A load that fails may leave anything in its own blocks."""
        (result,) = self.finish(seconds=180)
        source = self.raw if result.error else self._source
        source_blocks = blocks if result.error else SOURCE_BLOCKS
        pages(self.expected)[:, blocks] = pages(source)[:, source_blocks]
        return result


def pages(raw):
    """View a cache's bytes as [layer, block, byte]. A copy by token would take seconds here."""
    return raw.view(len(SHAPE.layers), SHAPE.blocks, -1)


def received_packets():
    time.sleep(0.1)  # The kernel gives the same reading again for about 10 ms.
    return int((COUNTERS / "rcvd_pkts").read_text())


def start_prefiller(**options):
    return Child(Prefiller, [SHAPE], "cpu", PATIENT | options)


def start_decoder(**options):
    return Child(LoggedDecoder, PATIENT | options)


def begin_load(prefiller, decoder, blocks):
    ticket = prefiller.call("offer", os.urandom(8).hex(), TOKENS, SOURCE_BLOCKS)
    decoder.call("begin_load", ticket, blocks)


def load(prefiller, decoder, blocks):
    """Do a hand-off, which must succeed and must change nothing but its own blocks."""
    begin_load(prefiller, decoder, blocks)
    result = decoder.call("end_load", blocks)
    assert not result.error, result.error
    assert result.nbytes == LOAD_BYTES
    assert decoder.call("exact")
    return result


def load_over_rdma(prefiller, decoder, blocks):
    """Do a hand-off, and check that the device carried about its bytes."""
    before = received_packets()
    assert load(prefiller, decoder, blocks).backend == "nixl"
    packets = received_packets() - before
    print(f"{LOAD_BYTES} bytes came in {packets} packets of up to {PACKET_BYTES}")
    # Connecting adds a trial read, and a stalled guest may send some packets again.
    assert LOAD_BYTES <= packets * PACKET_BYTES < 3 * LOAD_BYTES


def freeze_mid_load(prefiller, decoder):
    """Start a load into OTHER_BLOCKS, and return once the prefiller has stopped in its middle."""
    prefiller.call("fail_at", "freeze", MID_LOAD)
    begin_load(prefiller, decoder, OTHER_BLOCKS)
    _, status = os.waitpid(prefiller.process.pid, os.WUNTRACED)
    assert os.WIFSTOPPED(status)


def test_a_frozen_prefiller_costs_the_timeout_and_serves_again_when_it_resumes():
    with start_prefiller() as prefiller, start_decoder(timeout=TIMEOUT) as decoder:
        load_over_rdma(prefiller, decoder, FIRST_BLOCKS)
        freeze_mid_load(prefiller, decoder)
        result = decoder.call("end_load", OTHER_BLOCKS)
        assert result.cause == Cause.TIMEOUT
        assert result.seconds < 3 * TIMEOUT

        os.kill(prefiller.process.pid, signal.SIGCONT)
        assert prefiller.call("did_fail")
        load(prefiller, decoder, FIRST_BLOCKS)  # Nothing of the failed load may land late.
        load_over_rdma(prefiller, decoder, OTHER_BLOCKS)


def test_a_prefiller_that_is_killed_fails_its_load_and_no_other():
    with start_prefiller() as killed, start_prefiller() as other, start_decoder() as decoder:
        load_over_rdma(killed, decoder, FIRST_BLOCKS)
        freeze_mid_load(killed, decoder)
        killed.process.kill()
        result = decoder.call("end_load", OTHER_BLOCKS)
        assert result.error
        assert result.seconds < PATIENT["timeout"]
        load_over_rdma(other, decoder, OTHER_BLOCKS)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_a_decoder_that_stops_mid_load_holds_up_no_other(fault):
    with start_prefiller() as prefiller, start_decoder() as stopped, start_decoder() as other:
        load_over_rdma(prefiller, stopped, FIRST_BLOCKS)
        freeze_mid_load(prefiller, stopped)
        os.kill(stopped.process.pid, fault)
        os.kill(prefiller.process.pid, signal.SIGCONT)
        load_over_rdma(prefiller, other, FIRST_BLOCKS)
        if fault == signal.SIGSTOP:
            os.kill(stopped.process.pid, signal.SIGCONT)
            stopped.call("end_load", OTHER_BLOCKS)  # It may have failed, but may not be wrong.
            assert stopped.call("exact")
            load_over_rdma(prefiller, stopped, OTHER_BLOCKS)


def test_auto_runs_a_trial_over_rdma_and_logs_its_choice():
    with start_prefiller(backend="auto") as prefiller, start_decoder(backend="auto") as decoder:
        prefiller.call("hide", "shm")
        before = received_packets()
        result = load(prefiller, decoder, FIRST_BLOCKS)
        packets = received_packets() - before
        log = decoder.call("log")
    print(f"{packets} packets; {log}")
    assert packets * PACKET_BYTES > TRIAL_BYTES
    assert f" over {result.backend}: " in log
    # Either may win, since both are emulated.
    assert result.backend == "nixl" or "not nixl: it moved " in log


def test_the_doctor_lists_the_device_and_measures_it(capsys):
    before = received_packets()
    config = json.dumps({"kv_connector_extra_config": {"timeout": PATIENT["timeout"]}})
    flags = ["--backend=nixl", f"--host={HOST}", f"--kv-transfer-config={config}"]
    status = cli.main(["doctor", "--json", *flags])
    packets = received_packets() - before
    found = {each["check"]: each for each in json.loads(capsys.readouterr().out)["findings"]}
    print(f"{packets} packets", *found.values(), sep="\n")
    assert status == 0
    assert {each["level"] for each in found.values()} == {"ok"}
    assert found["rdma"]["text"].startswith("rxe0:1 is ACTIVE, Ethernet")
    assert found["nixl"]["text"].startswith("NIXL starts with RDMA")
    assert found["hand-off"]["facts"]["backend"] == "nixl"
    assert packets * PACKET_BYTES > found["hand-off"]["facts"]["bytes"]

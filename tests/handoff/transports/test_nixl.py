"""The nixl transport: reads that cannot be cancelled, and slots that are taken back."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from kvconn.cli.child import Child
from kvconn.errors import Cause, TransferError
from kvconn.handoff.transports.nixl import sender
from kvconn.handoff.transports.nixl.agent import Agent, NixlError
from kvconn.handoff.transports.nixl.network import tcp_bytes_received
from kvconn.handoff.transports.nixl.reads import Reads
from kvconn.handoff.transports.nixl.staging import MIN_SLOTS, SlotPool
from tests.helpers import ROOT
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import NIXL, SMALL_NIXL, Freezer, allow_ucx_tcp, open_reader, read

pytestmark = pytest.mark.slow

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=32)
BLOCKS = range(SHAPE.blocks)
TOKENS = SHAPE.blocks * SHAPE.block_size
PATIENT = SMALL_NIXL | {"timeout": 60}


class Prefillers(ExitStack):
    """Several prefillers in one process, which therefore freeze together."""

    def __init__(self, count):
        super().__init__()
        self._all = [self.enter_context(Prefiller([SHAPE], options=PATIENT)) for _ in range(count)]

    def endpoints(self):
        return [prefiller.connectors[0].endpoint for prefiller in self._all]


def reads_of(decoder):
    return decoder.connector.transports._usable["nixl"].reads()


def free_slots(decoder):
    return len(reads_of(decoder).staging.pool._free)


def freeze(child):
    os.kill(child.process.pid, signal.SIGSTOP)
    threads = [psutil.Process(each.id) for each in psutil.Process(child.process.pid).threads()]
    until(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))


def abandon_reads(child, readers, monkeypatch):
    """Freeze prefillers just before each reader's read starts, and let those reads time out."""
    start = Agent.start
    all_have_notices = threading.Barrier(len(readers), action=lambda: freeze(child))

    def start_once_frozen(agent, handle):
        all_have_notices.wait(30)
        start(agent, handle)

    def time_out(reader):
        with pytest.raises(TimeoutError):
            read(reader, 4, [0])
        reader.close()

    with monkeypatch.context() as patch, ThreadPoolExecutor(len(readers)) as threads:
        patch.setattr(Agent, "start", start_once_frozen)
        list(threads.map(time_out, readers))


def read_everything(decoder, prefiller):
    read(open_reader(decoder, prefiller.connectors[0].endpoint), TOKENS, BLOCKS)
    assert decoder.raw.equal(prefiller.raws[0])


@pytest.mark.parametrize("reuse", [False, True], ids=["as it is", "if the slot were reused"])
def test_bytes_that_land_late_hit_no_other_load(reuse, monkeypatch):
    """Over TCP, a read from a frozen prefiller lands once that prefiller resumes."""
    allow_ucx_tcp(monkeypatch)
    with (
        Child(Prefillers, 1) as frozen,
        Prefiller([SHAPE], options=PATIENT) as sound,
        Decoder(SHAPE, **SMALL_NIXL, timeout=2) as decoder,
    ):
        sound.raws[0].random_()
        reader = open_reader(decoder, sound.connectors[0].endpoint)
        abandon_reads(frozen, [open_reader(decoder, *frozen.call("endpoints"))], monkeypatch)
        reads = reads_of(decoder)
        (late,) = reads._abandoned
        late_slot = reads.staging.slots[late.slot]
        if reuse:
            reads.staging.pool.give_back(late.slot)
        finish = Reads.finish
        slots_used = []

        def finish_and_let_the_late_bytes_land(reads, this, peer_is_alive):
            finish(reads, this, peer_is_alive)
            slots_used.append(this.slot)
            # The worst moment is when the same slot holds a chunk that has yet to be scattered.
            if reads._abandoned and (this.slot == late.slot or len(slots_used) == 4 * MIN_SLOTS):
                before = reads.staging.read(late_slot)
                os.kill(frozen.process.pid, signal.SIGCONT)
                until(lambda: not reads._abandoned)
                assert not np.array_equal(reads.staging.read(late_slot), before)

        monkeypatch.setattr(Reads, "finish", finish_and_let_the_late_bytes_land)
        if reuse:
            # The slot would otherwise be in the pool twice.
            monkeypatch.setattr(Reads, "_reclaim", reclaim_without_giving_back)
            with pytest.raises(TransferError, match="a checksum differs"):
                read(reader, TOKENS, BLOCKS)
            assert not decoder.raw.equal(sound.raws[0])
        else:
            read(reader, TOKENS, BLOCKS)
            assert decoder.raw.equal(sound.raws[0])
            assert late.slot not in slots_used[: 4 * MIN_SLOTS]
            assert late.slot in slots_used
        assert not reads._abandoned


def reclaim_without_giving_back(reads):
    reads._abandoned[:] = [each for each in reads._abandoned if not reads._has_ended(each)]


def test_silent_prefillers_tie_up_one_slot_each_until_they_resume_or_die(monkeypatch):
    allow_ucx_tcp(monkeypatch)
    with (
        Child(Prefillers, MIN_SLOTS) as frozen,
        Prefiller([SHAPE], options=PATIENT) as sound,
        Decoder(SHAPE, **SMALL_NIXL, timeout=1.5) as decoder,
    ):
        endpoints = frozen.call("endpoints")
        staging = reads_of(decoder).staging
        for count, way_out in (MIN_SLOTS - 1, signal.SIGCONT), (MIN_SLOTS, signal.SIGKILL):
            readers = [open_reader(decoder, endpoint) for endpoint in endpoints[:count]]
            abandon_reads(frozen, readers, monkeypatch)
            assert free_slots(decoder) == MIN_SLOTS - count
            if count < MIN_SLOTS:
                read_everything(decoder, sound)
            else:
                with pytest.raises(TransferError, match="all 4 slots await bytes") as raised:
                    read_everything(decoder, sound)
                assert raised.value.cause == Cause.LOCAL_LIMIT
                transport = decoder.connector.transports._usable["nixl"]
                objection = transport.objection(decoder.connector.endpoint, endpoints[0])
                assert objection in str(raised.value)
            os.kill(frozen.process.pid, way_out)
            until(lambda: free_slots(decoder) == MIN_SLOTS)
        decoder.raw.zero_()
        read_everything(decoder, sound)
        assert reads_of(decoder).staging is staging
        assert len(reads_of(decoder).peers._users) == 1  # Only the sound prefiller has readers.


def test_a_path_on_which_no_read_ends_costs_one_slot_however_often_it_is_tried(monkeypatch):
    with (
        Prefiller([SHAPE], options=PATIENT) as prefiller,
        Decoder(SHAPE, **SMALL_NIXL) as decoder,
    ):
        with monkeypatch.context() as patch:
            patch.setattr(Agent, "has_ended", lambda agent, handle: False)
            patch.setattr(reads_of(decoder), "_timeout", 0.05)
            for _ in range(3 * MIN_SLOTS):
                with pytest.raises(TransferError, match="a trial read did not end"):
                    open_reader(decoder, prefiller.connectors[0].endpoint)
                assert free_slots(decoder) == MIN_SLOTS - 1
        read_everything(decoder, prefiller)
        assert free_slots(decoder) == MIN_SLOTS


def test_a_decoder_that_connects_again_and_again_costs_no_descriptors():
    with Prefiller([SHAPE], options=PATIENT) as prefiller, Decoder(SHAPE, **PATIENT) as decoder:
        before = psutil.Process().num_fds()
        for _ in range(50):
            open_reader(decoder, prefiller.connectors[0].endpoint).close()
        until(lambda: psutil.Process().num_fds() < before + 20)


def test_only_so_many_unused_connections_are_kept_and_a_dropped_one_is_made_again(monkeypatch):
    monkeypatch.setattr("kvconn.handoff.transports.nixl.reads.MAX_UNUSED_PEERS", 1)
    with Prefillers(3) as prefillers, Decoder(SHAPE, **PATIENT) as decoder:
        for block, endpoint in enumerate(2 * prefillers.endpoints()):
            with closing(open_reader(decoder, endpoint)) as reader:
                read(reader, 16, [block])
            assert len(reads_of(decoder).peers._unused) == 1
        decoder.expect([SHAPE], range(6), range(6), 6 * 16)
        assert decoder.exact()


def test_a_kept_connection_that_has_broken_is_replaced(monkeypatch):
    allow_ucx_tcp(monkeypatch)
    with Prefiller([SHAPE], options=PATIENT) as prefiller, Decoder(SHAPE, **PATIENT) as decoder:
        before = {each.fd for each in psutil.Process().net_connections("tcp")}
        open_reader(decoder, prefiller.connectors[0].endpoint).close()
        of_ucx = [fd for fd in tcp_bytes_received() if fd not in before]
        assert of_ucx
        with socket.socket(fileno=os.dup(of_ucx[0])) as cut:
            cut.shutdown(socket.SHUT_RDWR)
        read_everything(decoder, prefiller)


def test_closing_a_decoder_ends_its_abandoned_reads(monkeypatch):
    allow_ucx_tcp(monkeypatch)
    with Child(Prefillers, 1) as frozen:
        (endpoint,) = frozen.call("endpoints")
        with Decoder(SHAPE, **SMALL_NIXL):  # The process's first agent leaves UCX's own thread.
            pass
        connections_before = len(psutil.Process().net_connections())
        with Decoder(SHAPE, **SMALL_NIXL, timeout=1.5) as decoder:
            abandon_reads(frozen, [open_reader(decoder, endpoint)], monkeypatch)
        assert len(psutil.Process().net_connections()) <= connections_before
        assert "kvconn-nixl" not in [thread.name for thread in threading.enumerate()]
        frozen.process.kill()


def test_frozen_decoders_starve_no_other_and_discard_what_they_read_late(device, monkeypatch):
    """Their slots are refilled for another decoder before they read them."""
    with ExitStack() as stack:
        prefiller = stack.enter_context(Child(ImpatientPrefiller, device))
        endpoint = prefiller.call("endpoint")
        decoders = [stack.enter_context(Decoder(SHAPE, device, **PATIENT)) for _ in range(6)]
        sound, *others = [open_reader(decoder, endpoint) for decoder in decoders]
        freezer = Freezer(monkeypatch, Agent, "start")
        threads = stack.enter_context(ThreadPoolExecutor(len(others), "frozen"))
        stack.callback(freezer.thaw)
        reads = [threads.submit(read, reader, TOKENS, BLOCKS) for reader in others]
        assert all(freezer.stops_another(timeout=30) for _ in others)
        read(sound, TOKENS, BLOCKS)
        assert not any(each.done() for each in reads)
        freezer.thaw()
        for each in reads:
            each.result()
        _, expected = SHAPE.build(0)
        assert all(decoder.raw.cpu().equal(expected) for decoder in decoders)


class ImpatientPrefiller(Prefiller):
    """A prefiller that gives a decoder only 0.3 s to read a slot which others want."""

    def __init__(self, device):
        super().__init__([SHAPE], device, PATIENT)
        sender.READ_SHARE = 0.005

    def endpoint(self):
        return self.connectors[0].endpoint


def test_more_decoders_than_threads_and_slots_read_at_once(monkeypatch):
    monkeypatch.setattr("kvconn.net.listener.MIN_THREADS", 6)
    monkeypatch.setattr(sender, "TURN_SECONDS", 0)
    with ExitStack() as stack:
        prefiller = stack.enter_context(Prefiller([SHAPE], options=PATIENT | {"tcp_sockets": 1}))
        decoders = [stack.enter_context(Decoder(SHAPE, **PATIENT)) for _ in range(12)]
        with ThreadPoolExecutor(len(decoders)) as threads:
            list(threads.map(lambda decoder: read_everything(decoder, prefiller), decoders))


def test_a_prefiller_that_never_has_a_slot_fails_the_load_with_its_limit(monkeypatch):
    with Prefiller([SHAPE], options=PATIENT) as prefiller, Decoder(SHAPE, **PATIENT) as decoder:
        reader = open_reader(decoder, prefiller.connectors[0].endpoint)
        monkeypatch.setattr(sender, "SLOT_SHARE", 0.001)
        pool = prefiller.connectors[0].transports._usable["nixl"]._served.pool
        assert None not in [pool.take(1) for _ in range(MIN_SLOTS)]
        with pytest.raises(TransferError, match="raise its nixl_staging") as raised:
            read(reader, TOKENS, BLOCKS)
        assert raised.value.cause == Cause.PEER_LIMIT


def test_slots_go_to_those_who_wait_in_order():
    pool = SlotPool(3)
    assert [pool.take_further(), pool.take_further(), pool.take_further()] == [0, 1, None]
    assert [pool.take(0), pool.take(0)] == [2, None]
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(pool.take, 30)
        until(pool.is_wanted)
        second = threads.submit(pool.take, 30)
        until(lambda: len(pool._waiting) == 2)
        pool.give_back(1)
        assert first.result() == 1
        pool.give_back(0)
        assert second.result() == 0


def test_a_read_that_delivers_nothing_fails_the_trial_and_later_the_checksum(monkeypatch):
    with Prefiller([SHAPE], options=PATIENT) as prefiller, Decoder(SHAPE, **PATIENT) as decoder:
        reader = open_reader(decoder, prefiller.connectors[0].endpoint)
        monkeypatch.setattr(Agent, "start", lambda agent, handle: None)
        monkeypatch.setattr(Agent, "has_ended", lambda agent, handle: True)
        with pytest.raises(TransferError, match="a checksum differs") as raised:
            read(reader, TOKENS, BLOCKS)
        assert raised.value.cause == Cause.DAMAGED
        with pytest.raises(TransferError, match="not nixl: a trial read gave wrong bytes"):
            open_reader(decoder, prefiller.connectors[0].endpoint)


@pytest.mark.gpu
def test_full_chunks_between_gpus_and_host_memory_where_registration_fails(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    shape = Geometry(heads=8, widths=(128, 128), blocks=1024)  # This is three full chunks.
    tokens = shape.blocks * shape.block_size
    blocks = range(shape.blocks)
    _, expected = shape.build(0)
    register = Agent.register

    def register_only_host_memory(agent, region):
        if region.gpu is not None:
            raise NixlError("the test refuses GPU memory")
        register(agent, region)

    for map_gpu, words in (True, "64 MiB from GPU memory to GPU"), (False, "host memory to host"):
        with (
            Child(Prefiller, [shape], "cuda", NIXL | {"map_gpu": map_gpu}) as prefiller,
            Decoder(shape, "cuda", **NIXL) as decoder,
        ):
            ticket = prefiller.call("offer", "p", tokens, blocks)
            assert decoder.load("d", ticket, tokens, blocks).error is None
            assert decoder.raw.cpu().equal(expected)
            assert words in caplog.text
        monkeypatch.setattr(Agent, "register", register_only_host_memory)
    assert "staging is in host memory, because the test refuses" in caplog.text


IN_AN_ENGINE = """
import logging, os, sys, time
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller

def handled_signals():
    with open("/proc/self/status") as status:
        return [line for line in status if line.startswith("SigCgt")]

def hand_off(**options):
    prefiller = Prefiller([Geometry()], options=options)
    decoder = Decoder(Geometry(), **options)
    result = decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0])
    decoder.expect([Geometry()], [0], [0], 9)
    assert decoder.exact()
    return result.backend, prefiller, decoder

hand_off(host="127.0.0.1")
assert "nixl" not in sys.modules or os.path.isdir("/dev/infiniband")
before = handled_signals()
logging.getLogger("engine").addHandler(logging.FileHandler(sys.argv[1], mode="w"))
backend, *engines = hand_off(backend="nixl")
assert backend == "nixl"
assert handled_signals() == before
assert logging.raiseExceptions
logging.getLogger("engine").warning("the log is open")
began = time.process_time()
time.sleep(1)
assert time.process_time() - began < 0.25, "a thread spins"

# This is how vLLM's own connector uses NIXL.
import torch
from nixl._api import nixl_agent, nixl_agent_config
theirs = nixl_agent("theirs", nixl_agent_config(backends=["UCX"]))
source, dest = torch.rand(2, 1000)
theirs.register_memory([source, dest])
descriptors = [theirs.get_xfer_descs(tensor) for tensor in (dest, source)]
handle = theirs.initialize_xfer("READ", *descriptors, "theirs")
theirs.transfer(handle)
assert hand_off(backend="nixl")[0] == "nixl"
while theirs.check_xfer_state(handle) != "DONE":
    pass
assert dest.equal(source)
print("the end")
"""


def test_an_engine_keeps_its_signals_its_log_its_idle_cores_its_own_nixl_and_its_exit(tmp_path):
    """Nothing is closed before the process ends."""
    run = subprocess.run(
        [sys.executable, "-c", IN_AN_ENGINE, tmp_path / "log"],
        cwd=ROOT,
        env=os.environ | {"UCX_NET_DEVICES": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    assert "the end" in run.stdout
    assert (tmp_path / "log").read_text() == "the log is open\n"

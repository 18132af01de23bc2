"""What the nccl transport does beyond the contract: its barrier, its pool and its faults."""

import ctypes
import logging
import os
import re
import signal
import threading
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import permutations

import numpy as np
import pytest
import torch

import kvconn
from kvconn.cli.child import Child
from kvconn.copy import driver
from kvconn.errors import Cause
from kvconn.handoff.transports import registry
from kvconn.handoff.transports.nccl import barrier, bindings, transport
from kvconn.handoff.transports.nccl.pool import SLOTS, CommunicatorPool, NcclContext
from tests.helpers.caches import Geometry
from tests.helpers.peers import Both, Decoder, Prefiller, until
from tests.helpers.transports import open_reader, read, run_both_ends

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
NCCL = {"backend": "nccl"}


def communicators(decoder):
    """Return the connections that count against a decoder's `nccl_peers`."""
    return decoder.connector.transports._usable["nccl"].context.pool.held


# The barrier


def arrive_at_once(connection):
    barrier.barrier(connection, "the other")


def arrive_late(connection):
    ready = threading.Event()
    threading.Timer(1.2, ready.set).start()
    barrier.barrier(connection, "the slow one", ready.wait)


def test_a_barrier_outlasts_the_timeout_while_the_peer_answers():
    assert run_both_ends(arrive_at_once, arrive_late) == [None, None]


@pytest.mark.slow
def test_a_barrier_times_out_if_the_peer_is_silent():
    error, _ = run_both_ends(arrive_at_once, lambda connection: time.sleep(1.2))
    assert isinstance(error, TimeoutError)


def test_a_barrier_that_takes_too_long_fails_at_both_ends(monkeypatch):
    monkeypatch.setattr(barrier, "MAX_WAIT_SECONDS", 0.2)
    for error in run_both_ends(arrive_at_once, arrive_late):
        assert "waited 0.2 s for the slow one" in str(error)
        assert error.cause == Cause.TIMEOUT


def test_locks_that_are_acquired_in_order_cannot_deadlock(monkeypatch):
    monkeypatch.setattr(barrier, "MAX_WAIT_SECONDS", 5)
    locks = [threading.Lock() for _ in range(3)]

    def transfers(rank, peer):
        def acquire(seconds):
            return locks[rank].acquire(timeout=seconds)

        def run(connection):
            for _ in range(30):
                barrier.acquire_in_order(connection, "a lock", rank < peer, acquire)
                barrier.barrier(connection, "the end")
                locks[rank].release()

        return run

    pairs = list(permutations(range(3), 2))
    with ThreadPoolExecutor(len(pairs)) as pool:
        outcomes = [pool.submit(run_both_ends, transfers(a, b), transfers(b, a)) for a, b in pairs]
    assert [outcome.result() for outcome in outcomes] == [[None, None]] * 6


# The pool


class FakeConnection:
    hung_up = False

    def hang_up(self):
        self.hung_up = True


def test_the_pool_evicts_the_longest_idle_and_no_more_than_needed():
    pool = CommunicatorPool(2)
    old, new, waiter, rival = (FakeConnection() for _ in range(4))
    assert pool.acquire(old, evict=False, seconds=0)
    assert pool.acquire(new, evict=False, seconds=0)
    with pytest.raises(kvconn.TransferError, match="nccl_peers"):
        pool.acquire(waiter, evict=False, seconds=0)

    # A busy communicator is never evicted.
    assert not pool.acquire(waiter, evict=True, seconds=0)
    assert not old.hung_up
    assert not new.hung_up

    # Asking again evicts no second one while the first is still closing.
    pool.set_idle(old, True)
    pool.set_idle(new, True)
    for _ in range(2):
        assert not pool.acquire(waiter, evict=True, seconds=0)
        assert old.hung_up
        assert not new.hung_up

    # If a rival takes the room, the waiter evicts another.
    pool.release(old)
    assert pool.acquire(rival, evict=True, seconds=0)
    assert not pool.acquire(waiter, evict=True, seconds=0)
    assert new.hung_up
    pool.release(new)
    assert pool.acquire(waiter, evict=True, seconds=0)
    assert pool.held == {rival, waiter}


# The transport's own logic, on a CPU, with a stand-in for NCCL


class HostContext(NcclContext):
    """A context whose slots are in host memory."""

    def __init__(self, rank):
        slot_bytes = 256 << 10
        self._memory = np.zeros(SLOTS * slot_bytes, np.uint8)
        base = self._memory.ctypes.data
        self.rank = rank
        self.lock_order = os.urandom(16)
        self.slots = range(base, base + self._memory.size, slot_bytes)
        self.transfer_lock = threading.Lock()
        self.pool = CommunicatorPool(rank.options.nccl_peers)

    def close(self):
        assert self.wait_for_aborts()


@pytest.fixture
def fake_nccl(monkeypatch):
    """Replace NCCL with queues within this process, and return the class of its communicators."""
    queues = defaultdict(deque)

    class FakeCommunicator:
        connects = True

        def __init__(self, name, rank):
            self._queue = queues[name]
            self._rank = rank
            self._posted = deque()

        def ready(self):
            return self.connects

        def post(self, address, size):
            self._posted.append((address, size))

        def take_ended(self):
            # The bytes move as late as they may, so a slot that is reused too soon is noticed.
            if self._rank == bindings.SENDER:
                self._queue.append(ctypes.string_at(*self._posted.popleft()))
                return True
            if not self._queue:
                return False
            address, size = self._posted.popleft()
            data = self._queue.popleft()
            assert len(data) == size
            ctypes.memmove(address, data, size)
            return True

        def abort(self):
            self._posted.clear()

    monkeypatch.setattr(transport, "NcclContext", HostContext)
    monkeypatch.setattr(bindings, "Communicator", FakeCommunicator)
    monkeypatch.setattr(bindings, "unique_id", lambda: os.urandom(128))
    monkeypatch.setattr(driver, "free_memory", lambda: 8 << 30)
    return FakeCommunicator


def test_peers_share_one_fake_communicator_by_eviction(fake_nccl, caplog):
    blocks = range(20)  # These take more chunks than there are slots.
    with ExitStack() as stack:
        peers = [stack.enter_context(Prefiller([SHAPE], options=NCCL)) for _ in range(2)]
        decoder = stack.enter_context(Decoder(SHAPE, nccl_peers=1, **NCCL))
        for index, peer in enumerate(peers * 2):
            dest_blocks = range(20 * index, 20 * index + 20)
            result = decoder.load("d", peer.offer(str(index), 315, blocks), 315, dest_blocks)
            decoder.expect([SHAPE], blocks, dest_blocks, 315)
            assert result.error is None
            assert result.backend == "nccl"
        assert decoder.exact()
    assert caplog.text.count("closing an idle communicator") == 3


@pytest.mark.parametrize(("nccl_speed", "winner"), [(2.0, "nccl"), (0.5, "tcp")])
def test_auto_keeps_fake_nccl_only_if_it_wins_the_trial(fake_nccl, monkeypatch, nccl_speed, winner):
    measure_speed = registry._measure_speed

    def rigged_speed(reader, row_bytes):
        assert measure_speed(reader, row_bytes) > 0
        return nccl_speed if reader.transport == "nccl" else 1.0

    monkeypatch.setattr(registry, "TRIAL_BYTES", 2 << 20)
    monkeypatch.setattr(registry, "_measure_speed", rigged_speed)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE) as decoder:
        prefiller.hide("shm")
        result = decoder.load("d", prefiller.offer("p", 9, [1]), 9, [2])
        decoder.expect([SHAPE], [1], [2], 9)
        assert result.backend == winner
        assert decoder.exact()
        if winner == "tcp":
            (choice,) = decoder.connector.transports.choices
            assert choice.passed_over["nccl"] == "it moved 0.5 GB/s against 1"
            until(lambda: not communicators(decoder))

            monkeypatch.setattr(bindings, "Communicator", None)  # The trial is not run again.
            decoder.connector.suspend()
            decoder.connector.resume()
            assert decoder.load("d", prefiller.offer("q", 9, [1]), 9, [2]).backend == "tcp"
            assert decoder.connector.transports.choices == [choice, choice]


def test_auto_does_not_try_fake_nccl_again_after_it_has_stalled(fake_nccl, monkeypatch):
    monkeypatch.setattr(barrier, "MAX_WAIT_SECONDS", 0.7)
    fake_nccl.connects = False
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, timeout=0.5) as decoder:
        prefiller.hide("shm")
        for name in "ab":
            assert decoder.load("d", prefiller.offer(name, 9, [1]), 9, [2]).backend == "tcp"
            reason = decoder.connector.transports.choices[-1].passed_over["nccl"]
            assert "waited 0.7 s for NCCL to connect" in reason
            fake_nccl.connects = True
            decoder.connector.suspend()  # The next load then connects again.
            decoder.connector.resume()


def test_under_auto_a_long_idle_communicator_gives_way(monkeypatch):
    pool = CommunicatorPool(1)
    idle, new = FakeConnection(), FakeConnection()
    assert pool.acquire(idle, evict=False, seconds=0)
    pool.set_idle(idle, True)
    with pytest.raises(kvconn.TransferError, match="nccl_peers"):
        pool.acquire(new, evict=False, seconds=0)
    monkeypatch.setattr("kvconn.handoff.transports.nccl.pool.IDLE_SECONDS", 0)
    assert not pool.acquire(new, evict=False, seconds=0)
    assert idle.hung_up


def test_idle_fake_communicators_hold_no_thread(fake_nccl):
    with Prefiller([SHAPE], options=NCCL) as prefiller, Decoder(SHAPE, **NCCL) as decoder:
        threads_before = threading.active_count()
        for block in range(10):
            read(open_reader(decoder, prefiller.connectors[0].endpoint), 9, [block])
            decoder.expect([SHAPE], [block], [block], 9)
        assert threading.active_count() - threads_before < 5
        assert decoder.exact()


@pytest.mark.parametrize("backend", ["auto", "nccl"])
@pytest.mark.parametrize("full", ["decoder", "prefiller"])
def test_a_full_gpu_makes_no_fake_communicator(fake_nccl, monkeypatch, backend, full):
    def free_memory():
        at_prefiller = threading.current_thread().name == "kvconn-link"
        return 512 << 20 if at_prefiller == (full == "prefiller") else 8 << 30

    monkeypatch.setattr(driver, "free_memory", free_memory)
    monkeypatch.setattr(bindings, "Communicator", None)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend=backend) as decoder:
        prefiller.hide("shm")
        result = decoder.load("d", prefiller.offer("p", 9, [1]), 9, [2])
        if backend == "auto":
            assert result.backend == "tcp"
            decoder.expect([SHAPE], [1], [2], 9)
            reason = decoder.connector.transports.choices[0].passed_over["nccl"]
        else:
            assert result.cause == (Cause.LOCAL_LIMIT if full == "decoder" else Cause.PEER_LIMIT)
            reason = result.error
        assert decoder.exact()
        until(lambda: not communicators(decoder))
    assert "it has 512 MiB free, and kvconn needs 640 MiB for an NCCL communicator" in reason
    assert ("at the peer" in reason) == (full == "prefiller")


# Real NCCL


@pytest.mark.gpu
def test_a_gpu_that_is_full_at_start_up_does_without_nccl_and_compression(monkeypatch, caplog):
    monkeypatch.setattr(driver, "free_memory", lambda: 200 << 20)
    with (
        Prefiller([SHAPE], "cuda") as prefiller,
        Decoder(SHAPE, "cuda", host="127.0.0.1") as decoder,
    ):
        prefiller.hide("shm")
        assert decoder.load("d", prefiller.offer("p", 9, [1]), 9, [2]).backend == "tcp"
        decoder.expect([SHAPE], [1], [2], 9)
        assert decoder.exact()
        assert "200 MiB free" in decoder.connector.endpoint.absent["nccl"]
    assert "will not compress, because the GPU is out of memory" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_peer_lost_in_mid_transfer_is_aborted_and_the_next_request_connects(fault):
    options = NCCL | {"nccl_staging": "64KiB"}  # The long load then takes 1,000 chunks.
    with (
        Child(Prefiller, [SHAPE], "cuda", options) as lost,
        Child(Prefiller, [SHAPE], "cuda", options) as other,
        Decoder(SHAPE, "cuda", timeout=2, **options) as decoder,
    ):
        assert not decoder.load("d", lost.call("offer", "warm", 9, [0]), 9, [0]).error
        before = decoder.raw.clone()
        ticket = lost.call("offer", "p", 2000, range(125))
        decoder.start(decoder.claim("d", ticket, 2000, range(125)))
        until(lambda: not torch.equal(decoder.raw, before))
        os.kill(lost.process.pid, fault)
        (result,) = decoder.connector.poll(3)
        decoder.consumer.release("d")
        assert result.error
        until(lambda: not communicators(decoder))
        torch.cuda.synchronize()  # This would hang if a kernel were left spinning.

        os.kill(lost.process.pid, signal.SIGCONT)
        survivors = [other, lost] if fault == signal.SIGSTOP else [other]
        for peer in survivors:
            decoder.raw.copy_(before)
            decoder.expect([SHAPE], [0], [0], 9)
            result = decoder.load("d", peer.call("offer", "q", 40, [5, 6, 7]), 40, [3, 2, 1])
            decoder.expect([SHAPE], [5, 6, 7], [3, 2, 1], 40)
            assert result.error is None
            assert result.backend == "nccl"
            assert decoder.exact()


class Reducing(Both):
    """An engine that runs all-reduces with another engine while it loads, as a model would."""

    def join(self, folder, rank):
        torch.distributed.init_process_group(
            "nccl", init_method=f"file://{folder}/group", world_size=2, rank=rank
        )
        self.reduce(done=False)

    def reduce(self, done):
        """Run one all-reduce, and return how many of the two engines are done."""
        tensor = torch.full((1 << 16,), 3.0, device="cuda")
        tensor[0] = int(done)
        torch.distributed.all_reduce(tensor)
        assert (tensor[1:] == 6).all()
        return tensor[0].item()

    def finish(self, count):
        results = []
        steps = 0
        while self.reduce(done=len(results) == count) < 2:
            results += self.connector.poll()
            steps += 1
        assert steps > 1
        return results


@pytest.mark.gpu
def test_transfers_both_ways_run_beside_the_engines_own_collectives(tmp_path):
    options = NCCL | {"nccl_staging": "2MiB"}
    with ExitStack() as stack:
        engines = [
            stack.enter_context(Child(Reducing, SHAPE, "cuda", options, seed)) for seed in range(2)
        ]
        for rank, engine in enumerate(engines):
            engine.begin("join", tmp_path, rank)
        assert [engine.result(60) for engine in engines] == [None, None]

        def tickets_from(index):
            return [(index, engines[index].call("offer", str(request))) for request in range(8)]

        tickets = [tickets_from(1), tickets_from(0)]
        for engine, its_tickets in zip(engines, tickets, strict=True):
            engine.begin("load_all", its_tickets)
        assert [engine.result(60) for engine in engines] == [{"nccl"}] * 2


@pytest.mark.gpu
def test_more_peers_than_communicators_take_turns(caplog):
    caplog.set_level(logging.DEBUG, "kvconn")
    with ExitStack() as stack:
        peers = [stack.enter_context(Child(Prefiller, [SHAPE], "cuda", NCCL)) for _ in range(2)]
        decoder = stack.enter_context(Decoder(SHAPE, "cuda", nccl_peers=1, **NCCL))
        for block, peer in enumerate(peers * 2):
            ticket = peer.call("offer", str(block), 9, [block])
            assert not decoder.load("d", ticket, 9, [block]).error
            decoder.expect([SHAPE], [block], [block], 9)
        assert decoder.exact()
    assert len(re.findall(r"communicator 1 of 1, about \d+ MiB", caplog.text)) == 4
    assert caplog.text.count("closing an idle communicator") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("nccl_works", [True, False])
def test_auto_passes_over_nccl_that_is_slower_or_broken(nccl_works, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "kvconn")
    monkeypatch.setenv("UCX_TLS", "all")  # On a machine with RDMA, this keeps `auto` from nixl.
    options = {"host": "127.0.0.1"}
    with (
        Child(Prefiller, [SHAPE], "cuda", options) as prefiller,
        Decoder(SHAPE, "cuda", **options) as decoder,
    ):
        prefiller.call("hide", "shm")
        if not nccl_works:  # NCCL then sees two ranks on one GPU, which it refuses.
            prefiller.call("pass_for", os.environ["NCCL_HOSTID"])
        result = decoder.load("d", prefiller.call("offer", "p", 9, [1]), 9, [2])
        decoder.expect([SHAPE], [1], [2], 9)
        assert result.error is None
        assert result.backend == "tcp"
        assert decoder.exact()
        until(lambda: not communicators(decoder))
    reason = "not nccl: it moved" if nccl_works else "not nccl: .*NCCL"
    assert re.search(reason, caplog.text), caplog.text

"""What is NCCL's own, beyond the contract in test_handoff.py."""

import logging
import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch

import kvconn
from kvconn.cli.child import Child
from kvconn.handoff.transports.nccl import barrier
from kvconn.handoff.transports.nccl.pool import CommunicatorPool
from kvconn.net.connection import Connection
from tests.helpers.caches import Geometry
from tests.helpers.peers import Both, Decoder, Prefiller, until

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
NCCL = {"backend": "nccl"}


def both_ends(first, second):
    """Run two functions on the two ends of a link with a short timeout."""

    def run(action, connection, dialled):
        with closing(Connection(connection, "test", b"secret", 0.5, dialled)) as link:
            try:
                return action(link)
            except (kvconn.TransferError, TimeoutError) as error:
                return repr(error)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, (first, second), socket.socketpair(), (True, False)))


def test_a_meeting_outlasts_the_timeout_while_the_peer_answers(monkeypatch):
    def slow(link):
        late = threading.Event()
        threading.Timer(1.2, late.set).start()
        barrier.barrier(link, "the slow one", late.wait)

    def waits(link):
        barrier.barrier(link, "the other")

    assert both_ends(waits, slow) == [None, None]
    assert "TimeoutError" in both_ends(waits, lambda link: time.sleep(1.2))[0]
    monkeypatch.setattr(barrier, "PATIENCE_SECONDS", 0.2)
    assert all("waited 0.2 s for the slow one" in end for end in both_ends(waits, slow))


def test_turns_taken_in_order_cannot_deadlock(monkeypatch):
    monkeypatch.setattr(barrier, "PATIENCE_SECONDS", 5)
    turns = [threading.Lock() for _ in range(3)]

    def end(ours, theirs):
        def transfers(link):
            for _ in range(30):
                take = lambda seconds: turns[ours].acquire(timeout=seconds)  # noqa: E731
                barrier.take_in_order(link, "a turn", ours < theirs, take)
                barrier.barrier(link, "the end")
                turns[ours].release()

        return transfers

    pairs = [(end(a, b), end(b, a)) for a in range(3) for b in range(3) if a != b]
    with ThreadPoolExecutor(len(pairs)) as pool:
        assert list(pool.map(lambda pair: both_ends(*pair), pairs)) == [[None, None]] * 6


class Tenant:
    gone = False

    def hang_up(self):
        self.gone = True


def test_places_evict_the_longest_idle_and_no_more_than_needed():
    places, (old, new, waiter, rival) = CommunicatorPool(2), (Tenant() for _ in range(4))
    assert places.take(old, False, 0) and places.take(new, False, 0)
    with pytest.raises(kvconn.TransferError, match="nccl_peers"):
        places.take(waiter, False, 0)
    assert not places.take(waiter, True, 0) and not (old.gone or new.gone)  # both are busy
    for tenant in old, new:
        places.set_idle(tenant, True)
    for _ in range(2):
        assert not places.take(waiter, True, 0) and (old.gone, new.gone) == (True, False)
    places.free(old)
    assert places.take(rival, True, 0)
    assert not places.take(waiter, True, 0) and new.gone
    places.free(new)
    assert places.take(waiter, True, 0) and places.held == {rival, waiter}


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_peer_lost_in_mid_transfer_is_aborted_and_the_next_request_connects(fault):
    options = NCCL | {"nccl_staging": "64KiB"}  # 1,000 chunks
    with (
        Child(Prefiller, [SHAPE], "cuda", options) as lost,
        Child(Prefiller, [SHAPE], "cuda", options) as other,
        Decoder(SHAPE, "cuda", timeout=2, **options) as decoder,
    ):
        assert not decoder.load("d", lost.call("offer", "warm", 9, [0]), 9, [0]).error
        before = decoder.raw.clone()
        decoder.start(
            decoder.claim("d", lost.call("offer", "p", 2000, range(125)), 2000, range(125))
        )
        until(lambda: not torch.equal(decoder.raw, before))
        os.kill(lost.process.pid, fault)
        (result,) = decoder.connector.poll(3)
        decoder.consumer.release("d")
        assert result.error
        until(lambda: not decoder.connector._backends._hub.places.held)
        torch.cuda.synchronize()  # no kernel is left spinning
        os.kill(lost.process.pid, signal.SIGCONT)
        for peer in [other, lost] if fault == signal.SIGSTOP else [other]:
            decoder.raw.copy_(before)
            decoder.expect([SHAPE], [0], [0], 9)
            result = decoder.load("d", peer.call("offer", "q", 40, [5, 6, 7]), 40, [3, 2, 1])
            decoder.expect([SHAPE], [5, 6, 7], [3, 2, 1], 40)
            assert (result.error, result.backend) == (None, "nccl") and decoder.exact()


class Reducing(Both):
    """While it loads, it runs all-reduces of its own with the other engine, as a model would."""

    def join(self, folder, rank):
        torch.distributed.init_process_group("nccl", f"file://{folder}/group", None, 2, rank)
        self.reduce(0)

    def reduce(self, done):
        tensor = torch.full((1 << 16,), 3.0, device="cuda")
        tensor[0] = done
        torch.distributed.all_reduce(tensor)
        assert (tensor[1:] == 6).all()
        return tensor[0].item()

    def finish(self, count):
        results, steps = [], 0
        while self.reduce(len(results) == count) < 2:
            results += self.connector.poll()
            steps += 1
        assert steps > 1
        return results


@pytest.mark.gpu
def test_transfers_both_ways_run_beside_the_engines_own_collectives(tmp_path):
    options = NCCL | {"nccl_staging": "2MiB"}
    with ExitStack() as stack:
        engines = [stack.enter_context(Child(Reducing, SHAPE, "cuda", options, i)) for i in (0, 1)]
        for rank, engine in enumerate(engines):
            engine.begin("join", tmp_path, rank)
        assert [engine.result(60) for engine in engines] == [None, None]
        tickets = [[(i, engines[i].call("offer", str(n))) for n in range(8)] for i in (1, 0)]
        for engine, own in zip(engines, tickets, strict=True):
            engine.begin("load_all", own)
        assert [engine.result(60) for engine in engines] == [{"nccl"}] * 2


@pytest.mark.gpu
def test_more_peers_than_communicators_take_turns(caplog):
    caplog.set_level(logging.INFO, "kvconn")
    with ExitStack() as stack:
        peers = [stack.enter_context(Child(Prefiller, [SHAPE], "cuda", NCCL)) for _ in range(2)]
        decoder = stack.enter_context(Decoder(SHAPE, "cuda", nccl_peers=1, **NCCL))
        for i, peer in enumerate(peers * 2):
            assert not decoder.load("d", peer.call("offer", str(i), 9, [i]), 9, [i]).error
            decoder.expect([SHAPE], [i], [i], 9)
        assert decoder.exact()
    assert len(re.findall(r"communicator 1 of 1, about \d+ MiB", caplog.text)) == 4
    assert caplog.text.count("closing an idle communicator") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("nccl_works", [True, False])
def test_auto_passes_over_nccl_that_is_slower_or_broken(nccl_works, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    options = {"host": "127.0.0.1"}
    with (
        Child(Prefiller, [SHAPE], "cuda", options) as prefiller,
        Decoder(SHAPE, "cuda", **options) as decoder,
    ):
        prefiller.call("hide", "shm")
        if not nccl_works:  # it then sees two ranks on one GPU
            prefiller.call("pass_for", os.environ["NCCL_HOSTID"])
        result = decoder.load("d", prefiller.call("offer", "p", 9, [1]), 9, [2])
        decoder.expect([SHAPE], [1], [2], 9)
        assert (result.error, result.backend) == (None, "tcp") and decoder.exact()
        until(lambda: not decoder.connector._backends._hub.places.held)
    print(caplog.text)
    assert re.search("not nccl: it moved" if nccl_works else "not nccl: .*NCCL", caplog.text)

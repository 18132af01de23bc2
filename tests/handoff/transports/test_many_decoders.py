"""What a prefiller holds for many decoders, whether they are idle, frozen or all reading."""

import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvconn.cli.child import Child
from kvconn.errors import Cause, TransferError
from kvconn.handoff.lease_table import LeaseTableView
from kvconn.net.connection import Connection
from tests.helpers import limits
from tests.helpers.caches import Geometry
from tests.helpers.exponents import tame
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import ENCRYPT, TCP, Freezer, open_reader, read

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
TOKENS = 2000  # These are 12 MB, which is more than a socket's buffers hold.
BLOCKS = range(125)
DESCRIPTOR_LIMIT = 256
RESERVE_START = DESCRIPTOR_LIMIT * 7 // 8  # The descriptors from here on are left to the engine.


class LimitedPrefiller(Prefiller):
    """A prefiller that a parent process can put under real limits."""

    def __init__(self):
        super().__init__([SHAPE], options={"timeout": 2})
        self._limits = self.enter_context(ExitStack())
        # The pipes to a parent that has many files open keep their high numbers here.
        self._inherited = sum(int(fd) >= RESERVE_START for fd in os.listdir("/proc/self/fd"))

    def endpoint(self):
        return self.connectors[0].endpoint

    def descriptors(self):
        return len(os.listdir("/proc/self/fd")) - self._inherited

    def threads(self):
        return threading.active_count()

    def limit(self, name, *args):
        self._limits.enter_context(getattr(limits, name)(*args))

    def lift_limits(self):
        self._limits.close()


def ring_sizes():
    """Return the size of each mapping of a ring in this process."""
    sizes = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "kvconn-ring" in line:
            start, stop = line.split()[0].split("-")
            sizes.append(int(stop, 16) - int(start, 16))
    return sizes


@pytest.mark.slow
def test_idle_decoders_hold_no_thread_and_lock_out_neither_a_new_one_nor_the_engine():
    with Child(LimitedPrefiller) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        endpoint = prefiller.call("endpoint")
        threads_before = prefiller.call("threads")
        prefiller.call("limit", "limited", resource.RLIMIT_NOFILE, DESCRIPTOR_LIMIT)
        readers = []
        for index in range(2 * DESCRIPTOR_LIMIT):
            readers.append(open_reader(decoder, endpoint))
            read(readers[-1], 9, [index % 2])
        assert prefiller.call("threads") - threads_before < 8
        assert prefiller.call("descriptors") <= RESERVE_START + 1
        until(lambda: sum(reader.alive() for reader in readers) <= DESCRIPTOR_LIMIT // 2)
        assert readers[-1].alive()
        assert not readers[0].alive()

        assert not decoder.load("d", prefiller.call("offer", "p", 32, [0, 1]), 32, [0, 1]).error
        decoder.expect([SHAPE], [0, 1], [0, 1], 32)
        assert decoder.exact()


def test_decoders_that_have_mapped_the_lease_table_hold_no_thread():
    with Prefiller([SHAPE]) as prefiller, ExitStack() as stack:
        address = prefiller.producer._leases._engine.lease_table
        secret = prefiller.connectors[0]._rank.secret
        threads_before = threading.active_count()
        views = [LeaseTableView(address, secret, 10) for _ in range(30)]
        for view in views:
            stack.callback(view.close)
        assert threading.active_count() - threads_before < 8
        assert all(view.alive() for view in views)


@pytest.mark.slow
def test_a_prefiller_at_a_limit_names_it_as_its_own_and_no_slower_transport_is_chosen():
    with Child(LimitedPrefiller) as prefiller:
        endpoint = prefiller.call("endpoint")
        for limit, fix in [
            (["no_more_threads"], "ulimit -u"),
            (["spare_descriptors", 0], "ulimit -n"),
            (["spare_memory", 1 << 20], "memory limit"),
        ]:
            for backend in "auto", "tcp":
                prefiller.call("limit", *limit)
                with Decoder(SHAPE, backend=backend) as decoder:
                    with pytest.raises(TransferError, match=f"the prefiller .*{fix}") as raised:
                        read(open_reader(decoder, endpoint), TOKENS, BLOCKS)
                    assert raised.value.cause == Cause.PEER_LIMIT
                    assert "not shm" not in str(raised.value)
                prefiller.call("lift_limits")
            # The threads that this leaves let the next limit be met later than at their start.
            for backend, transport in ("auto", "shm-ring"), ("tcp", "tcp"):
                with Decoder(SHAPE, backend=backend) as decoder:
                    reader = open_reader(decoder, endpoint)
                    read(reader, 9, [0])
                    decoder.expect([SHAPE], [0], [0], 9)
                    assert reader.transport == transport
                    assert decoder.exact()


def connect_with_each_number_of_descriptors(endpoint):
    outcomes = set()
    for spare in range(5):
        with Decoder(SHAPE) as decoder, limits.spare_descriptors(spare):
            try:
                outcomes.add(open_reader(decoder, endpoint).transport)
            except TransferError as error:
                outcomes.add(error.cause)
    assert outcomes == {Cause.LOCAL_LIMIT, "shm-ring"}


@pytest.mark.slow
def test_a_decoder_that_is_short_of_descriptors_does_not_settle_for_tcp():
    with Prefiller([SHAPE]) as prefiller:
        limits.in_child(connect_with_each_number_of_descriptors, prefiller.connectors[0].endpoint)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [TCP, TCP | {"compress": True}, TCP | ENCRYPT, {"map_gpu": False}],
    ids=["tcp", "compressed", "encrypted", "ring"],
)
def test_frozen_decoders_starve_no_other_and_go_on_where_they_were(device, monkeypatch, options):
    monkeypatch.setattr("kvconn.net.listener.MIN_THREADS", 2)
    options = options | {"tcp_sockets": 1, "ring_size": "4MiB"}
    freezer = Freezer(monkeypatch, Connection, "read_into")
    with ExitStack() as stack:
        prefiller = stack.enter_context(Prefiller([SHAPE], device, options | {"timeout": 60}))
        kv = tame(prefiller.raws[0])
        prefiller.raws[0].copy_(kv)
        decoders = [stack.enter_context(Decoder(SHAPE, device, **options)) for _ in range(4)]
        sound, *others = [open_reader(each, prefiller.connectors[0].endpoint) for each in decoders]
        threads = stack.enter_context(ThreadPoolExecutor(3, "frozen"))
        stack.callback(freezer.thaw)
        everything = (SHAPE.blocks * SHAPE.block_size, range(SHAPE.blocks))
        reads = [threads.submit(read, reader, *everything) for reader in others]
        assert all(freezer.stops_another(timeout=10) for _ in others)
        read(sound, *everything)
        assert not any(each.done() for each in reads)
        freezer.thaw()
        for each in reads:
            each.result()
        assert all(decoder.raw.equal(kv) for decoder in decoders)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [TCP, TCP | ENCRYPT, {"map_gpu": False}], ids=["tcp", "encrypted", "ring"]
)
def test_more_decoders_than_threads_read_at_once(device, monkeypatch, options):
    monkeypatch.setattr("kvconn.net.listener.MIN_THREADS", 2)
    monkeypatch.setattr("kvconn.net.serving.TURN_SECONDS", 0)
    options = options | {"tcp_sockets": 2, "ring_size": "2MiB"}
    with ExitStack() as stack:
        prefiller = stack.enter_context(Prefiller([SHAPE], device, options))
        decoders = [stack.enter_context(Decoder(SHAPE, device, **options)) for _ in range(8)]

        def read_everything(decoder):
            reader = open_reader(decoder, prefiller.connectors[0].endpoint)
            read(reader, SHAPE.blocks * SHAPE.block_size, range(SHAPE.blocks))

        with ThreadPoolExecutor(len(decoders)) as threads:
            list(threads.map(read_everything, decoders))
        assert all(decoder.raw.equal(prefiller.raws[0]) for decoder in decoders)


def test_rings_keep_to_a_budget_and_idle_ones_are_given_up(device, monkeypatch):
    options = {"map_gpu": False, "ring_size": 4 << 20}
    with (
        Prefiller([SHAPE], device, options) as prefiller,
        Decoder(SHAPE, device, **options) as decoder,
    ):
        readers = [open_reader(decoder, prefiller.connectors[0].endpoint) for _ in range(20)]
        at_each_end = sum(ring_sizes()) / 2
        assert options["ring_size"] < at_each_end < 4 * options["ring_size"]

        monkeypatch.setattr("kvconn.handoff.transports.shm.host_ring.IDLE_SECONDS", 0.2)
        for block, reader in enumerate(readers):
            read(reader, 16, [block])
        until(lambda: not any(reader.alive() for reader in readers))
        until(lambda: len(ring_sizes()) == len(readers))  # Only the decoder's end is left.
        decoder.expect([SHAPE], range(20), range(20), 20 * 16)
        assert decoder.exact()


def test_a_decoder_that_is_dropped_before_it_has_spoken_dials_again(monkeypatch):
    dial = Connection.dial
    dialled = []

    def dial_and_be_dropped_once(*args):
        dialled.append(dial(*args))
        if len(dialled) == 1:
            dialled[0].hang_up()
        return dialled[-1]

    monkeypatch.setattr(Connection, "dial", dial_and_be_dropped_once)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        assert not decoder.load("d", prefiller.offer("p", 32, [0, 1]), 32, [0, 1]).error
        decoder.expect([SHAPE], [0, 1], [0, 1], 32)
        assert decoder.exact()
    assert len(dialled) == 2

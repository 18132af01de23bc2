"""How tcp moves many ranges as one read, and how its chunks pass through the bounce buffers."""

import random
from contextlib import ExitStack

import pytest

from kvconn.cache.sharding import assign
from kvconn.errors import Cause, TransferError
from kvconn.handoff.transports.base import RowRange
from kvconn.handoff.transports.ring import ReadRequest
from kvconn.handoff.transports.tcp import TcpTransport, bounce, buffers, compression, stream
from kvconn.handoff.transports.tcp.split import split
from kvconn.net import sockets
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller
from tests.helpers.transports import FaultyNetwork

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
TOKENS = 2000
BLOCKS = range(125)


class LayerReader(ExitStack):
    """A prefiller, and a decoder whose tcp reader has one group pair for each layer."""

    def __init__(self, device, **options):
        super().__init__()
        options["backend"] = "tcp"
        self.prefiller = self.enter_context(Prefiller([SHAPE], device, options))
        self.decoder = self.enter_context(Decoder(SHAPE, device, **options))
        endpoint = self.prefiller.connectors[0].endpoint
        self._pairs = tuple(
            (each,) for each in assign([endpoint.cache], self.decoder.cache.spec)[0]
        )
        self.reader = self.decoder.connector.transports.connect(endpoint, self._pairs, "it")
        self.callback(self.reader.close)

    def read(self, *steps):
        """Submit at once, for every layer, each of the `steps` of (start, stop)."""
        layers = range(len(self._pairs))
        ranges = [RowRange(pair, BLOCKS, BLOCKS, *step) for step in steps for pair in layers]
        transfer = self.reader.submit(ranges, self.decoder.connector._rank.copier.fence())
        while not transfer.poll():
            pass

    def exact(self):
        self.decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
        return self.decoder.exact()


@pytest.fixture
def late_copies(monkeypatch):
    """Make CPUs take a GPU's path, on which a copy happens only when it is awaited.

    A slot that is sent too early or reused too early then holds the wrong bytes. The fixture is the
    list of the copies that have been started and not awaited.
    """
    unfinished = []
    make_pool = bounce.BouncePool.__init__
    terms_for = TcpTransport._terms_for

    def make_pool_for_every_chunk(pool, rank):
        make_pool(pool, rank)
        pool.takes_every_chunk = True

    def delayed(start):
        def start_later(*args):
            def finish():
                start(*args)()
                unfinished.remove(finish)

            unfinished.append(finish)
            return finish

        return start_later

    monkeypatch.setattr(buffers, "CPU_SLOTS", buffers.GPU_SLOTS)
    monkeypatch.setitem(bounce.CHUNK_BYTES, "cpu", 100_000)
    monkeypatch.setattr(bounce.BouncePool, "__init__", make_pool_for_every_chunk)
    monkeypatch.setattr(
        TcpTransport, "_terms_for", lambda *args: terms_for(*args)._replace(xxh3=False)
    )
    monkeypatch.setattr(bounce.Bounce, "start_gather", delayed(bounce.Bounce.start_gather))
    monkeypatch.setattr(bounce.Bounce, "start_scatter", delayed(bounce.Bounce.start_scatter))
    return unfinished


@pytest.mark.parametrize("seed", range(20))
def test_a_split_has_every_row_once_and_in_even_parts(seed):
    rng = random.Random(seed)
    fetches = []
    for pair in range(rng.randint(1, 12)):
        start = rng.randrange(50)
        request = ReadRequest(pair, b"", start, start + rng.choice([1, 3, 200]))
        fetches.append(stream.Fetch(request, None, row_bytes=rng.choice([1, 7, 1000])))
    count = rng.randint(1, 8)

    def rows_of(some):
        requests = [fetch.request for fetch in some]
        return [(each.pair, row) for each in requests for row in range(each.start, each.stop)]

    parts = split(fetches, count)
    assert len(parts) <= count
    assert [row for part in parts for row in rows_of(part)] == rows_of(fetches)
    most = sum(fetch.size for fetch in fetches) / count + max(each.row_bytes for each in fetches)
    assert all(0 < sum(fetch.size for fetch in part) <= most for part in parts)


@pytest.mark.parametrize("compress", [False, True])
def test_many_ranges_arrive_on_no_more_sockets_than_one(device, monkeypatch, compress):
    dials = []
    dial = sockets.dial
    monkeypatch.setattr(sockets, "dial", lambda *args: dials.append(args) or dial(*args))
    with LayerReader(device, tcp_sockets=2, compress=compress) as link:
        link.read((0, 1), (1, 1), (1, 37), (37, TOKENS))
        assert link.exact()
    assert len(dials) <= 2


@pytest.mark.parametrize(("table_bytes", "sent_first"), [(1 << 20, 2), (10, 1)])
def test_the_next_request_goes_ahead_unless_it_is_large(monkeypatch, table_bytes, sent_first):
    monkeypatch.setattr(stream, "SOCKET_BUFFER_BYTES", table_bytes)
    with LayerReader("cpu", tcp_sockets=1) as link:
        connection = link.reader._first.connection
        events = []
        send = connection.send
        read_into = connection.read_into
        connection.send = lambda request: events.append("send") or send(request)
        connection.read_into = lambda buffer: events.append("read") or read_into(buffer)
        link.read((0, TOKENS))
        assert events.index("read") == sent_first
        assert link.exact()


def test_the_pairs_of_one_dtype_teach_one_policy(monkeypatch):
    recorded = []

    def record(policy, size, sent, seconds):
        recorded.append((policy, size))

    monkeypatch.setattr(compression.AdaptiveCompression, "record", record)
    with LayerReader("cpu") as link:
        link.read((0, 500))
        link.read((500, 1000), (1000, TOKENS))
    (first_policy, first_size), (second_policy, second_size) = recorded
    assert first_policy is second_policy
    assert second_size == 3 * first_size


@pytest.mark.parametrize("tcp_sockets", [1, 3])
def test_no_slot_is_used_before_its_copy_has_ended(late_copies, tcp_sockets):
    with LayerReader("cpu", tcp_sockets=tcp_sockets) as link:
        link.read((0, 37), (37, TOKENS))
        assert not late_copies
        assert link.exact()


@pytest.mark.parametrize("fault", ["flip_bit", "cut"])
def test_a_read_that_fails_leaves_no_copy_in_flight(late_copies, monkeypatch, fault):
    network = FaultyNetwork(monkeypatch)
    with LayerReader("cpu", tcp_sockets=1) as link:
        getattr(network, fault)(after=1_050_000)
        with pytest.raises(TransferError) as raised:
            link.read((0, TOKENS))
    assert raised.value.cause == (Cause.CONNECTION if fault == "cut" else Cause.DAMAGED)
    assert not late_copies


@pytest.mark.gpu
def test_a_gpu_with_no_room_for_a_bounce_buffer_still_loads(monkeypatch, caplog):
    monkeypatch.setattr(bounce, "GPU_BYTES", 1 << 50)
    with LayerReader("cuda") as link:
        link.read((0, TOKENS))
        assert link.exact()
    assert "tcp will slow the model" in caplog.text

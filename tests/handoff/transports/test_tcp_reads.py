"""How tcp moves many ranges as one read, and how its chunks pass through the bounce buffers."""

import random
from contextlib import ExitStack

import pytest

from kvconn.cache.sharding import assign
from kvconn.errors import Cause, TransferError
from kvconn.handoff.transports.base import RowRange
from kvconn.handoff.transports.ring import ReadRequest
from kvconn.handoff.transports.tcp import TcpTransport, bounce, compression, stream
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
def bounced(monkeypatch):
    """Make CPUs take a GPU's path. The fixture lists the chunks that a bounce buffer scatters."""
    chunks = []
    make_pool = bounce.BouncePool.__init__
    terms_for = TcpTransport._terms_for
    scatter = bounce.Bounce.scatter

    def make_pool_for_every_chunk(pool, rank):
        make_pool(pool, rank)
        pool.takes_every_chunk = True

    def terms_without_xxh3(transport, handshake):
        return terms_for(transport, handshake)._replace(xxh3=False)

    def listed_scatter(self, slices, blocks, chunk, *addresses):
        chunks.append(chunk)
        scatter(self, slices, blocks, chunk, *addresses)

    monkeypatch.setitem(bounce.CHUNK_BYTES, "cpu", 100_000)
    monkeypatch.setattr(bounce.BouncePool, "__init__", make_pool_for_every_chunk)
    monkeypatch.setattr(TcpTransport, "_terms_for", terms_without_xxh3)
    monkeypatch.setattr(bounce.Bounce, "scatter", listed_scatter)
    return chunks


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


def test_several_sockets_share_one_bounce_buffer(bounced):
    with LayerReader("cpu", tcp_sockets=3) as link:
        link.read((0, 37), (37, TOKENS))
        assert link.exact()
    assert 90_000 < max(chunk.size for chunk in bounced) <= 100_000


def test_a_flipped_bit_is_noticed_behind_a_bounce_buffer(bounced, monkeypatch):
    network = FaultyNetwork(monkeypatch)
    with LayerReader("cpu", tcp_sockets=1) as link:
        network.flip_bit(after=1_050_000)
        with pytest.raises(TransferError) as raised:
            link.read((0, TOKENS))
    assert raised.value.cause == Cause.DAMAGED
    assert bounced


@pytest.mark.gpu
def test_a_gpu_with_no_room_for_a_bounce_buffer_still_loads(monkeypatch, caplog):
    monkeypatch.setattr(bounce, "GPU_BYTES", 1 << 50)
    with LayerReader("cuda") as link:
        link.read((0, TOKENS))
        assert link.exact()
    assert "tcp will slow the model" in caplog.text

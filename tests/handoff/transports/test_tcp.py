"""What the tcp transport does beyond the contract: a network that damages or drops its bytes."""

import threading
import time

import pytest

from kvconn.errors import Cause
from kvconn.handoff.transports.spares import Spares
from kvconn.handoff.transports.tcp.stream import Receiver
from kvconn.handoff.transports.tcp.transport import TcpReader
from kvconn.net.connection import HungUp
from kvconn.net.serving import ServedConnection
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller
from tests.helpers.transports import FaultyNetwork, open_reader, read

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
TOKENS = 2000  # This is enough for a load to be split among all of the sockets.
BLOCKS = range(125)


def connect(decoder, prefiller):
    assert not decoder.load("d", prefiller.offer("warm", 9, [0]), 9, [0]).error


def hand_off(decoder, prefiller, name):
    return decoder.load("d", prefiller.offer(name, TOKENS, BLOCKS), TOKENS, BLOCKS)


@pytest.mark.parametrize(
    "offset",
    [
        pytest.param(0, marks=pytest.mark.slow),
        pytest.param(70_001, marks=pytest.mark.slow),
        5_000_003,
    ],
)
def test_one_flipped_bit_fails_the_load_and_the_next_is_right(device, monkeypatch, offset):
    network = FaultyNetwork(monkeypatch)
    with (
        Prefiller([SHAPE], device) as prefiller,
        Decoder(SHAPE, device, backend="tcp", tcp_sockets=3) as decoder,
    ):
        connect(decoder, prefiller)
        network.flip_bit(after=offset)
        result = hand_off(decoder, prefiller, "p")
        assert "checksum" in result.error
        assert result.cause == Cause.DAMAGED

        assert not hand_off(decoder, prefiller, "q").error
        decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
        assert decoder.exact()


def test_a_connection_that_breaks_is_made_again_for_the_same_load(monkeypatch):
    network = FaultyNetwork(monkeypatch)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        connect(decoder, prefiller)
        network.cut(after=3_000_000)
        assert not hand_off(decoder, prefiller, "p").error
        assert network.fault is None
        decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
        assert decoder.exact()


def test_a_read_waits_for_a_socket_that_passes_from_one_thread_to_another(monkeypatch):
    """One thread gives its socket back, and a second takes it for a part that a third has lost."""
    put_back = threading.Event()
    part_lost = threading.Event()
    taken_over = threading.Event()
    returned = threading.Event()
    roles = iter(["late", "loses", "gives"])
    mine = threading.local()
    all_begun = threading.Barrier(3)
    real_assist = TcpReader._assist
    real_fetch = Receiver.fetch
    real_put = Spares.put

    def assist(reader, split_read):
        mine.role = next(roles)
        if mine.role == "late":
            assert part_lost.wait(10)
        real_assist(reader, split_read)
        if mine.role == "loses":
            part_lost.set()

    def fetch(receiver, part):
        role = getattr(mine, "role", "first")
        if not getattr(mine, "has_begun", role == "late"):
            mine.has_begun = True
            all_begun.wait(10)
        if role == "first":
            assert taken_over.wait(10)
        elif role == "loses":
            assert put_back.wait(10)
            raise HungUp
        elif role == "late":
            taken_over.set()
            returned.wait(0.5)
        return real_fetch(receiver, part)

    def put(spares, spare):
        real_put(spares, spare)
        if getattr(mine, "role", None) == "gives" and hasattr(spare, "receiver"):
            put_back.set()
            assert taken_over.wait(10)

    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp", tcp_sockets=4) as decoder:
        reader = open_reader(decoder, prefiller.connectors[0].endpoint)
        decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
        monkeypatch.setattr(TcpReader, "_assist", assist)
        monkeypatch.setattr(Receiver, "fetch", fetch)
        monkeypatch.setattr(Spares, "put", put)
        read(reader, TOKENS, BLOCKS)
        exact = decoder.exact()
        returned.set()
        assert taken_over.is_set()
        assert exact


@pytest.mark.slow
@pytest.mark.parametrize("moving", [True, False])
def test_one_starved_socket_is_silent_only_if_the_others_are(monkeypatch, moving):
    write_some = ServedConnection.write_some
    starved = []
    began = time.monotonic()

    def write_slowly(connection, data):
        if not starved:
            starved.append(connection)
        if time.monotonic() - began > 2.5:
            return write_some(connection, data)
        time.sleep(0.05)
        return (
            write_some(connection, data[: 64 << 10]) if moving and connection not in starved else 0
        )

    with (
        Prefiller([SHAPE], options={"timeout": 1}) as prefiller,
        Decoder(SHAPE, backend="tcp", tcp_sockets=2, timeout=1) as decoder,
    ):
        reader = open_reader(decoder, prefiller.connectors[0].endpoint)
        monkeypatch.setattr(ServedConnection, "write_some", write_slowly)
        began = time.monotonic()
        if moving:
            read(reader, TOKENS, BLOCKS)
            decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
            assert decoder.exact()
        else:
            with pytest.raises(TimeoutError):
                read(reader, TOKENS, BLOCKS)

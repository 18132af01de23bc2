"""Buffers and sockets are kept while a rank is busy, and given back when it is idle."""

import threading
from contextlib import contextmanager

import psutil
import pytest

from kvconn.cli.bench.relay import tcp_port
from kvconn.handoff.transports import spares
from kvconn.handoff.transports.tcp import buffers, transport
from kvconn.net import sockets
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import open_reader, read

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
TOKENS = 2000
BLOCKS = range(125)


class Thing:
    closed = False

    def close(self):
        self.closed = True


def test_the_newest_spare_is_taken_and_the_oldest_closed():
    kept = spares.Spares(limit=2)
    oldest, middle, newest, late = (Thing() for _ in range(4))
    for thing in oldest, middle, newest:
        kept.put(thing)
    assert oldest.closed
    assert kept.take(lambda thing: True) is newest
    assert kept.take(lambda thing: thing is oldest) is None
    assert not middle.closed
    kept.close()
    kept.put(late)
    assert (middle.closed, newest.closed, late.closed) == (True, False, True)


def watch_pins(monkeypatch, copier):
    """Return the size of all that a kind of copier has ever pinned, and of what it has now."""
    ever = []
    now = []
    pin = type(copier).pin

    @contextmanager
    def watched_pin(copier, address, size):
        with pin(copier, address, size) as pinned:
            ever.append(size)
            now.append(size)
            yield pinned
            now.remove(size)

    monkeypatch.setattr(type(copier), "pin", watched_pin)
    return ever, now


def test_peers_share_buffers_that_are_not_pinned_again(device, monkeypatch):
    with Prefiller([SHAPE], device) as prefiller, Decoder(SHAPE, device, backend="tcp") as decoder:
        pinned, _ = watch_pins(monkeypatch, decoder.connector._rank.copier)
        readers = [open_reader(decoder, prefiller.connectors[0].endpoint) for _ in range(30)]
        assert not pinned
        for block, reader in enumerate(readers):
            read(reader, 16, [block])
        decoder.expect([SHAPE], range(30), range(30), 30 * 16)
        assert decoder.exact()
    # The prefiller may begin a read before its thread for the last has given its buffer back.
    assert len(pinned) < 8
    assert max(pinned) < 3 << 20


def count_sockets(prefiller):
    """Count both ends of the connections to a prefiller. CUDA opens descriptors of its own."""
    port = tcp_port(prefiller.connectors[0].endpoint)
    connections = psutil.Process().net_connections("tcp")
    return sum(port in (each.laddr.port, each.raddr.port) for each in connections if each.raddr)


@pytest.mark.slow
def test_only_a_large_read_opens_further_sockets_and_all_is_given_back(device, monkeypatch):
    monkeypatch.setattr(spares, "KEEP_SECONDS", 0.5)
    monkeypatch.setattr("kvconn.executor.IDLE_SECONDS", 0.5)
    monkeypatch.setattr("kvconn.net.listener.IDLE_SECONDS", 0.5)
    monkeypatch.setitem(transport.MIN_SOCKET_BYTES, device, 1 << 20)
    dials = []
    dial = sockets.dial
    monkeypatch.setattr(sockets, "dial", lambda *args: dials.append(args) or dial(*args))
    with Prefiller([SHAPE], device) as prefiller, Decoder(SHAPE, device, backend="tcp") as decoder:
        _, pinned = watch_pins(monkeypatch, decoder.connector._rank.copier)
        threads_before = threading.active_count()
        reader = open_reader(decoder, prefiller.connectors[0].endpoint)
        read(reader, 9, [0])
        assert len(dials) == 1
        assert count_sockets(prefiller) == 2

        decoder.expect([SHAPE], BLOCKS, BLOCKS, TOKENS)
        poison = decoder.raw.clone()
        for _ in range(2):  # The second round comes after all was given back.
            dials.clear()
            decoder.raw.copy_(poison)
            decoder.connector.synchronize()
            until(lambda: read(reader, TOKENS, BLOCKS) or dials)
            assert decoder.exact()
            until(lambda: not pinned)
            until(lambda: count_sockets(prefiller) == 2)
            until(lambda: threading.active_count() <= threads_before)


def test_a_silent_prefiller_makes_a_decoder_pin_nothing(monkeypatch):
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp", timeout=0.3) as decoder:
        reader = open_reader(decoder, prefiller.connectors[0].endpoint)
        monkeypatch.setattr(reader._first.connection, "send", lambda request: None)
        monkeypatch.setattr(buffers, "Buffer", None)
        with pytest.raises(TimeoutError):
            read(reader, 9, [0])

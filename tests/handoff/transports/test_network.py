"""Between hosts: choosing a back end, ports, secrets, and a network that misbehaves."""

import contextlib
import logging
import socket
import threading
import time
from contextlib import ExitStack

import pytest
import zmq

import kvconn
from kvconn.cli.child import Child
from kvconn.net import sockets
from tests.helpers.caches import Geometry
from tests.helpers.hosts import two_hosts
from tests.helpers.peers import Decoder, Prefiller, until
from tests.helpers.transports import Wire

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)
LONG = 2000, range(125)


def test_across_hosts_with_a_cable_that_is_pulled(device, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    with two_hosts() as (there, here), ExitStack() as stack:
        with there.entered():
            options = {"host": "10.77.0.0/24", "ports": "9000-9001"}
            prefiller = stack.enter_context(Child(Prefiller, [SHAPE], device, options))
        stack.enter_context(here.entered())
        decoder = stack.enter_context(Decoder(SHAPE, device, timeout=1))
        result = decoder.load("d", prefiller.call("offer", "p", *LONG), *LONG)
        decoder.expect([SHAPE], LONG[1], LONG[1], LONG[0])
        assert (result.error, result.backend) == (None, "tcp") and decoder.exact()
        (line,) = caplog.messages
        assert f"tcp://{there.address}:9001 over tcp: 8 sockets to {there.address}:9000" in line
        assert "not shm: the prefiller is on another host" in line and "not nccl: at the" in line

        load = decoder.claim("d", prefiller.call("offer", "cut", *LONG), *LONG)
        there.cable("down")
        decoder.start(load)
        assert "did not answer within 1 s" in decoder.finish()[0].error
        there.cable("up")

        def works_again():
            with contextlib.suppress(kvconn.TransferError):
                name = str(time.monotonic())
                return not decoder.load(name, prefiller.call("offer", name, *LONG), *LONG).error

        until(works_again)


def test_a_prefiller_that_sets_no_host_is_a_miss_that_says_so():
    with two_hosts() as (there, here), ExitStack() as stack:
        with there.entered():
            prefiller = stack.enter_context(Prefiller([SHAPE]))
        with here.entered(), Decoder(SHAPE, timeout=0.2) as decoder:
            ticket = prefiller.offer("p", 9, [0])
            with pytest.raises(kvconn.TransferError, match="set its option host"):
                decoder.claim("d", ticket, 9, [0])


@pytest.mark.parametrize("host", ["localhost", "::1", "[::1]"])
def test_a_host_may_be_a_name_or_ipv6(host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        if ":" in host:
            pytest.skip("no IPv6 here")
    with Prefiller([SHAPE], options={"host": host}) as p, Decoder(SHAPE, backend="tcp") as decoder:
        assert decoder.load("d", p.offer("p", 9, [0]), 9, [0]).backend == "tcp"


def test_start_up_errors_name_the_fix_and_leave_nothing():
    before = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for options, message in [
            ({"ports": port}, f"ports={port}-{port}: too many of these are in use"),
            ({"host": "203.0.113.77"}, "this machine has no address 203.0.113.77"),
            ({"host": "198.51.100.0/24"}, "no address in that subnet"),
            ({"host": "0.0.0.0"}, "cannot be dialled"),
            ({"backend": "nccl"}, "NCCL needs a cache on a GPU"),
        ]:
            with pytest.raises(ValueError, match=message):
                kvconn.Connector(SHAPE.build(0)[0], **options)
    assert set(threading.enumerate()) <= before


def test_engines_with_no_back_end_in_common_miss():
    with (
        Prefiller([SHAPE], options={"backend": "shm"}) as prefiller,
        Decoder(SHAPE, backend="tcp") as decoder,
        pytest.raises(kvconn.TransferError, match="not tcp: at the prefiller, backend is shm"),
    ):
        decoder.claim("d", prefiller.offer("p", 9, [0]), 9, [0])


def test_a_forced_back_end_does_not_fall_back():
    with two_hosts() as (there, here), ExitStack() as stack:
        with there.entered():
            prefiller = stack.enter_context(Prefiller([SHAPE], options={"host": there.address}))
        with here.entered(), Decoder(SHAPE, backend="shm") as decoder:
            result = decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0])
    assert "not shm: the prefiller is on another host" in result.error and decoder.exact()


def test_a_ticket_with_another_secret_dials_nothing(monkeypatch):
    monkeypatch.setenv("KVCONN_SECRET", "the prefiller's own secret")
    with Prefiller([SHAPE]) as prefiller:
        ticket, address = prefiller.offer("p", 9, [0]), prefiller.producer._server.address
    monkeypatch.delenv("KVCONN_SECRET")
    with socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))) as trap:
        trap.settimeout(0.5)
        with Decoder(SHAPE) as decoder:
            with pytest.raises(kvconn.TransferError, match="secrets differ"):
                decoder.claim("d", ticket, 9, [0])
            with pytest.raises(TimeoutError):
                trap.accept()
        monkeypatch.setenv("KVCONN_SECRET", "the prefiller's own secret\r\n")
        with Decoder(SHAPE) as decoder:
            decoder.consumer.claim("d", ticket, range(9))
            trap.settimeout(10)
            trap.accept()[0].close()


@pytest.mark.parametrize("at", [0, 70_001, 5_000_003])
def test_one_flipped_bit_fails_the_load_and_the_next_is_right(device, monkeypatch, at):
    wire = Wire(monkeypatch)
    with (
        Prefiller([SHAPE], device) as prefiller,
        Decoder(SHAPE, device, backend="tcp", tcp_sockets=3) as decoder,
    ):
        assert not decoder.load("d", prefiller.offer("warm", 9, [0]), 9, [0]).error
        wire.harm, wire.at = "flip", at
        assert "checksum" in decoder.load("d", prefiller.offer("p", *LONG), *LONG).error
        assert not decoder.load("d", prefiller.offer("q", *LONG), *LONG).error
        decoder.expect([SHAPE], LONG[1], LONG[1], LONG[0])
        assert decoder.exact()


def test_a_connection_that_breaks_is_made_again_for_the_same_load(monkeypatch):
    wire = Wire(monkeypatch)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        assert not decoder.load("d", prefiller.offer("warm", 9, [0]), 9, [0]).error
        wire.harm, wire.at = "cut", 3_000_000
        assert not decoder.load("d", prefiller.offer("p", *LONG), *LONG).error
        decoder.expect([SHAPE], LONG[1], LONG[1], LONG[0])
        assert wire.harm is None and decoder.exact()


def test_strangers_on_the_port_are_dropped_quietly(caplog):
    with (
        Prefiller([SHAPE], options={"timeout": 0.3}) as prefiller,
        Decoder(SHAPE, backend="tcp") as decoder,
    ):
        place = prefiller.connectors[0].endpoint.addresses["tcp"].partition("@")[2]
        for words in b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 1000:
            heard = b""
            with sockets.dial(place, 10) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(words)
                while more := stranger.recv(1000):
                    heard += more
            assert len(heard) <= 48  # a nonce and a proof
        assert not decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0]).error
    assert not caplog.messages


def test_silent_strangers_keep_no_decoder_out(monkeypatch):
    monkeypatch.setattr("kvconn.net.listener.MAX_CONNECTIONS", 20)
    monkeypatch.setattr("kvconn.net.listener.MAX_UNAUTHENTICATED", 4)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        place = prefiller.connectors[0].endpoint.addresses["tcp"].partition("@")[2]
        for _ in range(40):
            prefiller.enter_context(sockets.dial(place, 10)).recv(1)
        assert not decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0]).error


def test_a_stranger_gets_no_message_through_to_the_lease_port(monkeypatch):
    heard = []
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE) as decoder, zmq.Context() as context:
        server, answer = prefiller.producer._server, prefiller.producer._server._answer
        monkeypatch.setattr(server, "_answer", lambda data: heard.append(data) or answer(data))
        for curve in False, True:
            with context.socket(zmq.DEALER) as stranger:
                if curve:
                    stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
                    stranger.curve_serverkey = zmq.curve_keypair()[0]
                stranger.linger = 200
                stranger.connect(server.address)
                stranger.send(b"noise")
                time.sleep(0.2)
        assert not decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0]).error
    assert heard and b"noise" not in heard

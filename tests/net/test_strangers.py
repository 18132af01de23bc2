"""What a process that lacks the secret can do to a prefiller's ports, or with a ticket."""

import contextlib
import socket
import time

import pytest
import zmq

import kvconn
from kvconn.errors import Cause
from kvconn.net import peers, sockets
from kvconn.net.authentication import NONCE_BYTES, PROOF_BYTES
from kvconn.net.connection import split_address
from tests.helpers.caches import Geometry
from tests.helpers.peers import Decoder, Prefiller

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=128)


def dial_rank(prefiller):
    """Return a plain socket that is connected to the TCP port of the prefiller's rank."""
    _, host_port = split_address(prefiller.connectors[0].endpoint.addresses["tcp"])
    return sockets.dial(host_port, 10)


def hand_off(decoder, prefiller):
    assert not decoder.load("d", prefiller.offer("p", 9, [0]), 9, [0]).error


@pytest.mark.parametrize("encrypt", [False, True])
def test_strangers_on_the_port_are_dropped_quietly(caplog, encrypt):
    with (
        Prefiller([SHAPE], options={"timeout": 0.3, "encrypt": encrypt}) as prefiller,
        Decoder(SHAPE, backend="tcp", encrypt=encrypt) as decoder,
    ):
        for greeting in [b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 1000]:
            received = b""
            with dial_rank(prefiller) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(greeting)
                while more := stranger.recv(1000):
                    received += more
            assert len(received) <= NONCE_BYTES + PROOF_BYTES
        hand_off(decoder, prefiller)
    assert not caplog.messages


def test_silent_strangers_keep_no_decoder_out(monkeypatch):
    monkeypatch.setattr(peers, "MAX_CONNECTIONS", 20)
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE, backend="tcp") as decoder:
        for _ in range(40):
            stranger = prefiller.enter_context(dial_rank(prefiller))
            stranger.recv(1)  # This waits until the listener has accepted it.
        hand_off(decoder, prefiller)


def test_a_stranger_gets_no_message_through_to_the_lease_port(monkeypatch):
    received = []
    with Prefiller([SHAPE]) as prefiller, Decoder(SHAPE) as decoder, zmq.Context() as context:
        server = prefiller.producer._server
        answer = server._answer

        def record_and_answer(sender, data):
            received.append(data)
            return answer(sender, data)

        monkeypatch.setattr(server, "_answer", record_and_answer)
        for use_curve in [False, True]:
            with context.socket(zmq.DEALER) as stranger:
                if use_curve:
                    stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
                    stranger.curve_serverkey, _ = zmq.curve_keypair()
                stranger.linger = 200
                stranger.connect(server.address)
                stranger.send(b"noise")
                time.sleep(0.2)
        hand_off(decoder, prefiller)
    assert received
    assert b"noise" not in received


def test_a_ticket_with_another_secret_makes_the_decoder_connect_nowhere(monkeypatch):
    monkeypatch.setenv("KVCONN_SECRET", "the prefiller's own secret")
    with Prefiller([SHAPE]) as prefiller:
        ticket = prefiller.offer("p", 9, [0])
        lease_port = int(prefiller.producer._server.address.rpartition(":")[2])
    monkeypatch.delenv("KVCONN_SECRET")

    with socket.create_server(("127.0.0.1", lease_port)) as watcher:
        watcher.settimeout(0.5)
        with Decoder(SHAPE) as decoder:
            with pytest.raises(kvconn.TransferError, match="secrets differ") as raised:
                decoder.claim("d", ticket, 9, [0])
            assert raised.value.cause == Cause.SECRET
            with pytest.raises(TimeoutError):
                watcher.accept()

        # With the right secret it does connect. A line ending is not part of a secret.
        monkeypatch.setenv("KVCONN_SECRET", "the prefiller's own secret\r\n")
        with Decoder(SHAPE) as decoder:
            decoder.consumer.claim("d", ticket, range(9))
            watcher.settimeout(10)
            connection, _ = watcher.accept()
            connection.close()

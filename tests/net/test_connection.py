"""How a connection fails, and the cause that each failure carries."""

import select
import socket
import threading

import pytest

from kvconn.errors import Cause
from kvconn.handoff.protocol.streams import Follow
from kvconn.net.authentication import WrongSecret
from kvconn.net.connection import CannotConnect, Connection, HungUp
from tests.helpers.transports import run_both_ends


def do_nothing(connection):
    pass


def test_both_ends_notice_that_their_secrets_differ():
    for error in run_both_ends(do_nothing, do_nothing, secrets=(b"one", b"another")):
        assert isinstance(error, WrongSecret)
        assert error.cause == Cause.SECRET


def test_a_peer_that_hangs_up_ends_a_read():
    error, _ = run_both_ends(lambda connection: connection.read_into(bytearray(1)), do_nothing)
    assert isinstance(error, HungUp)
    assert error.cause == Cause.CONNECTION


def receive_when_complete(connection):
    while (message := connection.receive_without_waiting(Follow)) is None:
        connection.expect(select.POLLIN)
    return message


def test_messages_are_put_together_from_single_bytes_without_waiting():
    messages = [Follow(b"first"), Follow(b"second")]
    byte_sent = threading.Barrier(2, timeout=10)
    byte_taken = threading.Barrier(2, timeout=10)

    def send(connection):
        for byte in b"".join(map(connection.frame, messages)):
            connection.write(bytes([byte]))
            byte_sent.wait()
            byte_taken.wait()

    def receive(connection):
        received = []
        while len(received) < len(messages):
            byte_sent.wait()
            if message := connection.receive_without_waiting(Follow):
                received.append(message)
            byte_taken.wait()
        return received

    assert run_both_ends(send, receive) == [None, messages]


@pytest.mark.parametrize(
    ("send", "expected"),
    [
        (lambda peer: peer.write(peer.frame(Follow(b"lease"))[:-1]), "hung up"),
        (lambda peer: peer.refuse("no threads"), "reached a limit: no threads"),
        (lambda peer: peer.write(b"\xff" * 4), "a message of 4294967295 bytes"),
    ],
    ids=["cut", "refused", "too long"],
)
@pytest.mark.parametrize("receive", [receive_when_complete, lambda end: end.receive(Follow)])
@pytest.mark.parametrize("encrypt", [False, True])
def test_a_message_that_cannot_come_is_an_error(send, expected, receive, encrypt):
    _, error = run_both_ends(send, receive, encrypt=(encrypt, encrypt), timeout=10)
    assert expected in str(error)


def test_a_port_on_which_nothing_listens_cannot_be_connected_to():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        host_port = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(CannotConnect, match=f"cannot connect to {host_port}") as raised:
            Connection.dial(f"name@{host_port}", b"secret", timeout=1)
    assert raised.value.cause == Cause.CONNECTION

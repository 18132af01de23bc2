"""How a connection fails, and the cause that each failure carries."""

import socket

import pytest

from kvconn.errors import Cause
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


def test_a_port_on_which_nothing_listens_cannot_be_connected_to():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        host_port = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(CannotConnect, match=f"cannot connect to {host_port}") as raised:
            Connection.dial(f"name@{host_port}", b"secret", timeout=1)
    assert raised.value.cause == Cause.CONNECTION

"""What the wire format refuses, and the cause and the noun with which it says so."""

from typing import NamedTuple

import pytest

from kvconn.errors import Cause, TransferError
from kvconn.net import wire

SECRET = b"secret"


@wire.message("Example")
class ExampleMessage(NamedTuple):
    number: int


@wire.message("Example", noun="later example")
class LaterExample(NamedTuple):
    """The same message as a later release might send it."""

    number: int
    appended: str = ""


SEALED = wire.seal(SECRET, ExampleMessage(1))


def test_fields_may_be_appended_to_a_message():
    later = wire.seal(SECRET, LaterExample(1, "new"))
    assert wire.unseal(SECRET, ExampleMessage, later) == ExampleMessage(1)
    assert wire.unseal(SECRET, LaterExample, SEALED) == LaterExample(1, "")


@pytest.mark.parametrize(
    ("data", "text", "cause"),
    [
        (SEALED[:10], "is mangled", Cause.OTHER),
        (b"\2" + SEALED[1:], "has version 2", Cause.OTHER),
        (wire.seal(SECRET, ExampleMessage("one")), "is malformed", Cause.OTHER),
        (wire.seal(b"another", ExampleMessage(1)), "has a bad signature", Cause.SECRET),
    ],
    ids=["short", "version", "type", "secret"],
)
def test_a_bad_message_is_refused(data, text, cause):
    with pytest.raises(TransferError, match=f"the example message {text}") as raised:
        wire.unseal(SECRET, ExampleMessage, data)
    assert raised.value.cause == cause


def test_an_error_uses_the_declared_noun():
    with pytest.raises(TransferError, match="the later example is mangled"):
        wire.unseal(SECRET, LaterExample, b"")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, Cause.BAD_TICKET),
        ("not base64!", Cause.BAD_TICKET),
        ("AAAA", Cause.BAD_TICKET),
        (wire.write_signed(SECRET, ExampleMessage("one")), Cause.BAD_TICKET),
        (wire.write_signed(b"another", ExampleMessage(1)), Cause.SECRET),
    ],
    ids=["no-string", "no-base64", "short", "type", "secret"],
)
def test_a_bad_ticket_is_refused(text, cause):
    with pytest.raises(TransferError) as raised:
        wire.read_signed(SECRET, ExampleMessage, text)
    assert raised.value.cause == cause

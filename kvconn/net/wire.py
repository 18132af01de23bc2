"""The wire format: named tuples as signed bytes, and tickets as text.

A sealed message is one byte of version, an HMAC-SHA256, and the tuple in msgpack. Fields go by
position, so a message may gain fields only at its end, and they need defaults.

Decoding is written here, and not left to msgspec, for two reasons: the base install does not
include msgspec, and a named tuple must ignore the fields that a later release appends.
"""

import base64
import binascii
import functools
import hmac
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import msgpack

from kvconn.errors import Cause, TransferError
from kvconn.net.authentication import derive

VERSION = 1
MAX_BYTES = 16 << 20
MAX_TICKET_CHARS = 1 << 20  # This is enough for some 196,000 blocks.
STORE_TICKET_PREFIX = "store."  # No other ticket holds a dot, which is not part of base64.

_VERSION_BYTE = bytes([VERSION])
_SIGNATURE_BYTES = 32
_BODY_OFFSET = len(_VERSION_BYTE) + _SIGNATURE_BYTES
_SMALL_BODY_BYTES = 1024  # A body this small cannot make msgpack allocate much.

Message = tuple[Any, ...]
T = TypeVar("T", bound=Message)

# Such a function checks what msgpack unpacked against one type, and builds a value of that type.
_Decode = Callable[[Any], Any]


class _Declaration(NamedTuple):
    signed_prefix: bytes  # The version and the tag, which are signed before the body.
    noun: str  # What errors call the message.


_DECLARATIONS: dict[type, _Declaration] = {}


def message(tag: str, noun: str = "") -> Callable[[type[T]], type[T]]:
    """Declare a named tuple as a message.

    The tag is signed with the body, so that one kind of message cannot pass as another. It must
    therefore never change. Errors call the message `noun`, or else by the words of its class name.
    """

    def declare(kind: type[T]) -> type[T]:
        words = re.findall("[A-Z][^A-Z]*", kind.__name__)
        _DECLARATIONS[kind] = _Declaration(
            signed_prefix=_VERSION_BYTE + tag.encode() + b"\0",
            noun=noun or " ".join(words).lower(),
        )
        return kind

    return declare


def seal(secret: bytes, message: Message) -> bytes:
    """Encode and sign a message."""
    body = msgpack.packb(message)
    return _VERSION_BYTE + _signature(secret, type(message), body) + body


def unseal(secret: bytes, kind: type[T], data: bytes, cause: Cause = Cause.OTHER) -> T:
    """Check and decode a message. Nothing is parsed until the signature is known to be good.

    A bad signature raises TransferError with Cause.SECRET, and any other fault with `cause`.
    """
    noun = _DECLARATIONS[kind].noun
    if not _BODY_OFFSET < len(data) <= MAX_BYTES:
        raise TransferError(f"the {noun} is mangled: it has {len(data)} bytes", cause=cause)
    if data[0] != VERSION:
        raise TransferError(
            f"the {noun} has version {data[0]}, and this kvconn speaks {VERSION}", cause=cause
        )
    signature = data[len(_VERSION_BYTE) : _BODY_OFFSET]
    body = data[_BODY_OFFSET:]
    if not hmac.compare_digest(signature, _signature(secret, kind, body)):
        raise TransferError(
            f"the {noun} has a bad signature: it is mangled, or the engines' secrets differ",
            cause=Cause.SECRET,
        )
    try:
        message: T = _decoder(kind)(_unpack(body))
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise TransferError(f"the {noun} is malformed: {error}", cause=cause) from None
    return message


def write_signed(secret: bytes, ticket: Message) -> str:
    """Seal a ticket as text that is safe in JSON and in a URL."""
    return base64.urlsafe_b64encode(seal(secret, ticket)).decode()


def read_signed(secret: bytes, kind: type[T], text: object) -> T:
    """Check and decode a ticket. `text` comes from an HTTP client, so it may be anything."""
    if not isinstance(text, str) or len(text) > MAX_TICKET_CHARS:
        raise TransferError(
            f"a ticket is a string of at most {MAX_TICKET_CHARS} characters", cause=Cause.BAD_TICKET
        )
    # The standard library's URL-safe decoder skips bad characters, and only this one is strict.
    standard = text.replace("-", "+").replace("_", "/")
    try:
        data = binascii.a2b_base64(standard, strict_mode=True)
    except ValueError:
        raise TransferError(
            "the ticket is mangled: it is not base64", cause=Cause.BAD_TICKET
        ) from None
    return unseal(secret, kind, data, Cause.BAD_TICKET)


def is_store_ticket(text: object) -> bool:
    """Return whether a ticket, which is not checked here, is for a hand-off through a store."""
    return isinstance(text, str) and text.startswith(STORE_TICKET_PREFIX)


def _signature(secret: bytes, kind: type, body: bytes) -> bytes:
    return derive(secret, _DECLARATIONS[kind].signed_prefix + body)


def _unpack(body: bytes) -> object:
    # msgpack allocates each nested list at the length that the list claims. Skipping over the body
    # first allocates nothing, and fails if those claims are false.
    if len(body) > _SMALL_BODY_BYTES:
        unpacker = msgpack.Unpacker(max_buffer_size=len(body))
        unpacker.feed(body)
        unpacker.skip()
    return msgpack.unpackb(body)


@functools.cache
def _decoder(hint: Any) -> _Decode:
    """Return what decodes a plain type, a named tuple, `X | None`, `tuple[X, ...]` or a dict."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is types.UnionType:
        return _optional_decoder(_decoder(arguments[0]))
    if origin is tuple:
        return _sequence_decoder(_decoder(arguments[0]))
    if origin is dict:
        return _dict_decoder(_decoder(arguments[0]), _decoder(arguments[1]))
    if issubclass(hint, tuple):
        return _record_decoder(hint)
    return functools.partial(_expect, hint)


def _optional_decoder(decode: _Decode) -> _Decode:
    return lambda value: None if value is None else decode(value)


def _sequence_decoder(decode_item: _Decode) -> _Decode:
    return lambda value: tuple(map(decode_item, _expect(list, value)))


def _dict_decoder(decode_key: _Decode, decode_item: _Decode) -> _Decode:
    def decode(value: object) -> dict[object, object]:
        items = _expect(dict, value).items()
        return {decode_key(key): decode_item(item) for key, item in items}

    return decode


def _record_decoder(kind: type) -> _Decode:
    hints = list(get_type_hints(kind).values())
    decoders = [_decoder(hint) for hint in hints]

    def decode(value: object) -> object:
        fields = []
        # The zip is not strict, so fields that a later release appends are ignored.
        for hint, decode_field, item in zip(hints, decoders, _expect(list, value), strict=False):
            # Most fields are of a plain type, and sparing them a call speeds up every hand-off.
            if type(item) is not hint:
                item = decode_field(item)
            fields.append(item)
        return kind(*fields)

    return decode


def _expect(kind: type, value: object) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value

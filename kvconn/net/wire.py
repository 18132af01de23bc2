"""Named tuples as signed bytes: a version, an HMAC-SHA256, and msgpack."""

import base64
import binascii
import functools
import hmac
import types
from collections.abc import Callable
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import msgpack

from kvconn.errors import TransferError

VERSION = 1
MAX_BYTES = 16 << 20
_HEAD = bytes([VERSION])
_BODY = len(_HEAD) + 32
_HARMLESS_BYTES = 1024

T = TypeVar("T", bound=tuple[Any, ...])


_TAGS: dict[type, str] = {}


def message(tag: str) -> Callable[[type[T]], type[T]]:
    """Declare a named tuple as a message. The tag is signed with it, so a tag never changes."""

    def declare(kind: type[T]) -> type[T]:
        _TAGS[kind] = tag
        return kind

    return declare


def seal(secret: bytes, message: tuple[Any, ...]) -> bytes:
    body = msgpack.packb(message)
    return _HEAD + _signature(secret, type(message), body) + body


def unseal(secret: bytes, kind: type[T], data: bytes) -> T:
    """Nothing is parsed until the signature is known to be good."""
    what = _TAGS[kind].lower()
    if not _BODY < len(data) <= MAX_BYTES:
        raise TransferError(f"the {what} is mangled: it has {len(data)} bytes")
    if data[0] != VERSION:
        raise TransferError(f"the {what} has version {data[0]}, and this kvconn speaks {VERSION}")
    body = data[_BODY:]
    if not hmac.compare_digest(data[1:_BODY], _signature(secret, kind, body)):
        raise TransferError(
            f"the {what} has a bad signature: it is mangled, or the engines' secrets differ"
        )
    try:
        message: T = _reader(kind)(_unpack(body))
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise TransferError(f"the {what} is malformed: {error}") from None
    return message


def _unpack(body: bytes) -> Any:
    # msgpack allocates each nested list at the length that it claims. Skipping allocates nothing.
    if len(body) > _HARMLESS_BYTES:
        unpacker = msgpack.Unpacker(max_buffer_size=len(body))
        unpacker.feed(body)
        unpacker.skip()
    return msgpack.unpackb(body)


def _signature(secret: bytes, kind: type, body: bytes) -> bytes:
    # Signing the tag keeps one kind of message from passing as another.
    return hmac.digest(secret, _HEAD + _TAGS[kind].encode() + b"\0" + body, "sha256")


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


@functools.cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    """A function that checks unpacked data against a type and builds it."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is types.UnionType:
        some = _reader(args[0])
        return lambda value: None if value is None else some(value)
    if origin is tuple:
        item = _reader(args[0])
        return lambda value: tuple(map(item, _expect(list, value)))
    if origin is dict:
        key, item = map(_reader, args)
        return lambda value: {key(k): item(v) for k, v in _expect(dict, value).items()}
    if issubclass(hint, tuple):
        return _record_reader(hint)
    return functools.partial(_expect, hint)


def _record_reader(kind: Any) -> Callable[[Any], Any]:
    fields = [(hint, _reader(hint)) for hint in get_type_hints(kind).values()]

    def read(value: Any) -> Any:
        # Fields that a later release appends are ignored. Most are plain, and need no call.
        pairs = zip(fields, _expect(list, value), strict=False)
        return kind(*[v if type(v) is hint else build(v) for (hint, build), v in pairs])

    return read


MAX_TICKET_CHARS = 1 << 20  # some 196,000 blocks


def write_signed(secret: bytes, ticket: tuple[Any, ...]) -> str:
    return base64.urlsafe_b64encode(seal(secret, ticket)).decode()


def read_signed(secret: bytes, kind: type[T], text: object) -> T:
    if not isinstance(text, str) or len(text) > MAX_TICKET_CHARS:
        raise TransferError(f"a ticket is a string of at most {MAX_TICKET_CHARS} characters")
    try:
        data = binascii.a2b_base64(text.replace("-", "+").replace("_", "/"), strict_mode=True)
    except ValueError:
        raise TransferError("the ticket is mangled: it is not base64") from None
    return unseal(secret, kind, data)


STORE_TICKET_PREFIX = "store."  # no other ticket has a dot


def is_store_ticket(text: object) -> bool:
    return isinstance(text, str) and text.startswith(STORE_TICKET_PREFIX)

"""The ticket: a signed note of where one prompt's KV is held."""

import base64
import binascii
import hashlib
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack

from kvconn.errors import TransferError
from kvconn.protocol import wire
from kvconn.protocol.wire import T, seal, unseal

MAX_CHARS = 1 << 20  # some 196,000 blocks


class Table(NamedTuple):
    first: int  # the blocks before these have left their window
    blocks: bytes  # little-endian int32


@wire.message("Ticket")
class Ticket(NamedTuple):
    address: str
    engine: bytes  # new for every start, so that nothing known of an old engine is reused
    lease: bytes
    tokens: int
    prompt: bytes
    model: bytes
    tables: tuple[Table, ...]
    family: bytes = b""  # leads to the tickets of the other prompts in the same call

    def well_formed(self, tokens: int, tables: int) -> bool:
        """Whether it can be unpacked, into no more memory than a prompt of `tokens` may take."""
        return (self.tokens, len(self.tables)) == (tokens, tables) and all(
            0 <= first <= tokens and len(blocks) % 4 == 0 for first, blocks in self.tables
        )


def write_signed(secret: bytes, ticket: tuple[Any, ...]) -> str:
    return base64.urlsafe_b64encode(seal(secret, ticket)).decode()


def read_signed(secret: bytes, kind: type[T], text: object) -> T:
    if not isinstance(text, str) or len(text) > MAX_CHARS:
        raise TransferError(f"a ticket is a string of at most {MAX_CHARS} characters")
    try:
        data = binascii.a2b_base64(text.replace("-", "+").replace("_", "/"), strict_mode=True)
    except ValueError:
        raise TransferError("the ticket is mangled: it is not base64") from None
    return unseal(secret, kind, data)


def pack_tokens(tokens: Sequence[int]) -> bytes:
    if isinstance(tokens, array) and tokens.typecode == "i":  # as vLLM keeps them
        return tokens.tobytes()
    try:
        return struct.Struct(f"{len(tokens)}i").pack(*tokens)
    except struct.error:
        raise ValueError("tokens must be a flat list of 32-bit integers") from None


def prompt_digest(tokens: Sequence[int], context: bytes) -> bytes:
    """Names a prompt whatever the block size. `context` is all else that its KV depends on."""
    packed = pack_tokens(tokens)
    return hashlib.sha256(len(packed).to_bytes(8, "little") + packed + context).digest()


def model_digest(model: Mapping[str, str]) -> bytes:
    if not (
        isinstance(model, Mapping)
        and model
        and all(isinstance(text, str) for item in model.items() for text in item)
    ):
        raise ValueError("a model's identity maps strings to strings; see kvconn.model_identity")
    return hashlib.sha256(msgpack.packb(sorted(model.items()))).digest()

"""The ticket: a signed note of where one prompt's KV is held."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from kvconn.cache.identity import pack_tokens
from kvconn.net import wire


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


def prompt_digest(tokens: Sequence[int], context: bytes) -> bytes:
    """Names a prompt whatever the block size. `context` is all else that its KV depends on."""
    packed = pack_tokens(tokens)
    return hashlib.sha256(len(packed).to_bytes(8, "little") + packed + context).digest()

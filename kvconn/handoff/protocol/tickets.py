"""The ticket, which tells a decoder where a prefiller holds the KV of one prompt.

A ticket passes through routers and clients as signed text. It goes on the wire, so its fields may
only be appended to.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from kvconn.cache.groups import NULL_BLOCK
from kvconn.cache.identity import pack_tokens
from kvconn.net import wire

# A ticket's family begins with the digest of its call's id. Any further bytes tell apart the calls
# that have the same id. Only the prefiller looks inside.
FAMILY_NAME_BYTES = 16
_BLOCK_ID_BYTES = 4


class Table(NamedTuple):
    """The prefiller's block table for one cache group, as a ticket carries it."""

    first: int  # The number of leading blocks that have left their window and are not listed.
    blocks: bytes  # The ids of the other blocks, as little-endian int32.

    @classmethod
    def pack(cls, first: int, blocks: Sequence[int]) -> "Table":
        return cls(first, struct.pack(f"<{len(blocks)}i", *blocks))

    def unpack(self) -> list[int]:
        """Return the whole block table, with a null block for each one that is not listed."""
        count = len(self.blocks) // _BLOCK_ID_BYTES
        table = [NULL_BLOCK] * self.first
        table.extend(struct.unpack(f"<{count}i", self.blocks))
        return table

    def head(self, count: int) -> "Table":
        """Return the table with at most its first `count` listed blocks."""
        return self._replace(blocks=self.blocks[: count * _BLOCK_ID_BYTES])


@wire.message("Ticket")
class Ticket(NamedTuple):
    """Names a lease, the blocks under it, and the prompt and model that their KV belongs to."""

    address: str  # Where the prefiller's scheduler takes lease messages.
    engine: bytes  # Random for each start, so nothing known of an old engine applies to a new one.
    lease: bytes
    tokens: int
    prompt: bytes  # From `prompt_digest`.
    model: bytes  # From `model_digest`.
    tables: tuple[Table, ...]  # One for each cache group.
    family: bytes = b""  # Names the HTTP call, so that a decoder can find its other prompts.
    # If this is more than `tokens`, the blocks also hold the KV of the prompt's last tokens. The
    # first release ignores it, and loads `tokens`.
    held_tokens: int = 0
    first_token: bytes = b""  # The token that the prefiller sampled, in its adapter's encoding.
    unfinished: bool = False  # The prefill is still running, so there are no `tables` yet.

    @property
    def loadable_tokens(self) -> int:
        """The number of tokens whose KV a decoder may load."""
        return max(self.tokens, self.held_tokens)

    def well_formed(self, tokens: int, tables: int) -> bool:
        """Return whether it can be unpacked, into no more memory than `tokens` tokens need."""
        if self.tokens != tokens or len(self.tables) != (0 if self.unfinished else tables):
            return False
        for table in self.tables:
            if not 0 <= table.first <= tokens or len(table.blocks) % _BLOCK_ID_BYTES:
                return False
        return True


@wire.message("PrefillerAddress")
class PrefillerAddress(NamedTuple):
    """What a ticket says of its prefiller, for a decoder that starts before there is a ticket.

    A router may keep it for many calls. It travels as signed text, so a client cannot make a
    decoder dial an address of the client's choosing.
    """

    address: str
    engine: bytes
    model: bytes
    resets: int  # How often the prefiller's caches have been reset.
    weights: str  # The name of the prefiller's weights, if they have been updated.

    def unfinished_ticket(self, call: str, tokens: Sequence[int], context: bytes) -> Ticket:
        """Return a ticket, as yet with no lease, for one prompt of the call that has this name.

        The family depends on the whole address, so an outdated address names no lease.
        """
        # A client may choose the name, so it can have any length and need not be valid Unicode.
        named = repr(tuple(self)).encode() + call.encode(errors="surrogatepass")
        return Ticket(
            address=self.address,
            engine=self.engine,
            lease=b"",
            tokens=len(tokens),
            prompt=prompt_digest(tokens, context),
            model=self.model,
            tables=(),
            family=hashlib.sha256(named).digest()[:FAMILY_NAME_BYTES],
            unfinished=True,
        )


def prompt_digest(tokens: Sequence[int], context: bytes) -> bytes:
    """Identify a prompt, whatever the block size. `context` is all else that its KV depends on."""
    packed = pack_tokens(tokens)
    length = len(packed).to_bytes(8, "little")
    return hashlib.sha256(length + packed + context).digest()

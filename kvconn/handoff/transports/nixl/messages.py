"""What the two ends of the nixl transport say on their TCP connection.

NIXL carries only the chunks. After the handshake, a connection is set up like this:

1. The prefiller sends a StagingOffer.
2. The decoder reads the known bytes with NIXL, compares them, and sends an Acceptance.

The prefiller then answers each ReadRequest:

1. For each chunk, it gathers the rows into a slot and sends a ChunkNotice that names the slot.
2. The decoder reads that slot into one of its own, sends SlotRead, and scatters the chunk.
3. The prefiller ends its answer with a ChunkNotice that names no slot, and confirms some chunks.

A NIXL read succeeds whatever the slot holds by then, so only confirmed rows count. The prefiller
confirms a chunk if it kept the slot until SlotRead came. It may end an answer early, to give its
thread or its slots to other decoders, and the decoder then asks again for the other rows.
"""

from typing import NamedTuple

from kvconn.net import wire

NAME = "nixl"


class Region(NamedTuple):
    """Memory of some process, as NIXL names it."""

    address: int
    size: int
    gpu: int | None  # The index of the GPU that has it, or None for host memory.

    def part(self, offset: int, size: int) -> "Region":
        return Region(self.address + offset, size, self.gpu)


@wire.message("StagingOffer")
class StagingOffer(NamedTuple):
    """Lets the decoder read the prefiller's staging memory."""

    metadata: bytes  # NIXL's own, which holds the keys to that memory.
    slots: tuple[Region, ...]
    known: Region  # It holds the bytes that follow from `seed`, and never changes.
    seed: bytes


@wire.message("Acceptance")
class Acceptance(NamedTuple):
    """Says that the known bytes arrived."""

    slot_bytes: int  # The size of a chunk, which on a slow path is less than the handshake's.


@wire.message("ChunkNotice")
class ChunkNotice(NamedTuple):
    """Says that the next chunk is in a slot, or that the answer has ended."""

    slot: int | None  # This is None at the end.
    checksum: int = 0
    confirmed: int = 0  # At the end, how many chunks were read before their slots were reused.


@wire.message("SlotRead")
class SlotRead(NamedTuple):
    """Says that the decoder has read the oldest slot that it was told of."""

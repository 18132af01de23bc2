"""What a prefiller's rank has written of the leases whose prefills are still running."""

from typing import NamedTuple

from kvconn.handoff.protocol.tickets import Table


class StreamStep(NamedTuple):
    """Once its step has run, positions 0 to `tokens` of a lease are written, in these blocks.

    Nothing counts as written before a lease's first StreamStep has run. That includes a hit in the
    prefix cache, whose blocks this very step may be writing.
    """

    lease: bytes
    tokens: int
    tables: tuple[Table, ...]  # One for each cache group. Only those of full attention are used.

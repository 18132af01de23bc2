"""The sweep's speed targets. Each is set against a figure of the same run, or a link's rate."""

from collections.abc import Sequence

from kvconn.cli.bench.client.settings import Link
from kvconn.cli.bench.report import ENCRYPTED_TCP, NIXL_TRANSPORT, PINNED_STORE, SweepRow

SHAPE = "llama-8b"  # It has scattered blocks in vLLM's default layout.
SLOW_LINK = Link("tcp", 25)

TIMES_NIXL = 5
SHARE_OF_TCP = 0.6
# A whole hand-off fills a link at this share of its rate, since it takes time to start and to end.
SHARE_OF_LINK = 0.9
SHARE_OF_PLAIN_READS = 0.7
SHARES_OF_PINNED_COPY = {"load": 0.9, "save": 0.75}
FAR_STORES = ("disk", "redis", "rediss", "s3")  # These are the rows of --store that have a target.


def with_targets(rows: Sequence[SweepRow]) -> list[SweepRow]:
    """Return the rows, with a target in each that has one."""
    return [_with_target(row, rows) if row.shape == SHAPE else row for row in rows]


def _with_target(row: SweepRow, rows: Sequence[SweepRow]) -> SweepRow:
    same_request = [each for each in rows if (each.shape, each.tokens) == (row.shape, row.tokens)]
    speeds = {(each.backend, each.measure): each.gbps for each in same_request}
    if row.backend == NIXL_TRANSPORT and ("nixl", "read") in speeds:
        target = f"{TIMES_NIXL} times NIXL's own read"
        gbps = TIMES_NIXL * speeds["nixl", "read"]
    elif row.backend == ENCRYPTED_TCP and row.measure == "hand-off":
        target = f"{SHARE_OF_TCP:.0%} of unencrypted tcp"
        gbps = SHARE_OF_TCP * speeds["tcp", "hand-off"]
    elif row.backend == ENCRYPTED_TCP:
        target = f"{SHARE_OF_LINK:.0%} of the link's rate"
        gbps = SHARE_OF_LINK * SLOW_LINK.gbit / 8
    elif row.backend == PINNED_STORE:
        share = SHARES_OF_PINNED_COPY[row.measure]
        target = f"{share:.0%} of a pinned copy"
        gbps = share * row.limit_gbps
    elif row.backend in FAR_STORES:
        target = f"{SHARE_OF_PLAIN_READS:.0%} of plain reads"
        gbps = SHARE_OF_PLAIN_READS * row.limit_gbps
    else:
        return row
    return row._replace(target=target, target_gbps=round(gbps, 3))

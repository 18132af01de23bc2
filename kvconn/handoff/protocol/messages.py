"""What a decoder asks a prefiller's scheduler about a lease, and how the scheduler answers.

Any message may be lost, repeated or overtaken. A decoder repeats a request until it is answered,
and recognises the answer by its nonce. Fields may only be appended.
"""

from typing import NamedTuple

from kvconn.cache.sharding import HeadSlice, assign
from kvconn.cache.spec import CacheSpec, LayerSpec
from kvconn.config.options import TRANSPORTS
from kvconn.errors import Cause, Failure
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.net import wire
from kvconn.rank import Endpoint

# The values of LeaseRequest.op.
CLAIM = "claim"  # Take or renew a claim on the lease. The nonce names the claim.
CHECK = "check"  # Ask whether the lease still holds.
FIND = "find"  # Ask for the ticket of another prompt in the same family.
RELEASE = "release"  # Give a claim up. This is not answered.

# The values of LeaseReply.state.
HELD = "held"
WRITING = "writing"  # The prefiller's GPU has not finished the KV, so the decoder asks again.
GONE = "gone"
# Only an early claim gets these two; see announcements.py.
ABSENT = "absent"  # The prefiller has yet to hear of the prompt.
QUEUED = "queued"  # The prompt waits for its turn at the prefiller.

WHOLE_CALL = b""  # As the `prompt` of an early RELEASE, this stands for all of the family's.

SENDS_PER_TIMEOUT = 4  # How often a request is sent before the prefiller counts as silent.


class EngineDescription(NamedTuple):
    """What a decoder must know of a prefiller, and asks for once."""

    model: dict[str, str]
    ranks: tuple[Endpoint, ...]
    lease_table: str  # The address at which a decoder on the same host can map the lease table.
    # Whether these ranks are only a part of their engine, whose other ranks have leases of their
    # own. A load then fills only the heads that these ranks hold.
    partial: bool = False
    # Whether the engine's own timeout ends a prefill that is stuck. Claims and loads then wait for
    # as long as the prefiller answers, however long its steps are.
    has_own_timeout: bool = False

    def slices_for(self, dest: CacheSpec, rank: int = 0) -> dict[int, list[HeadSlice]]:
        """Return what a decoder's rank reads from each of these ranks, as `assign` does."""
        caches = [endpoint.cache for endpoint in self.ranks]
        if self.partial:
            held = {layer.name: layer for cache in caches for layer in cache.layers}
            layers = (_common_heads(layer, held.get(layer.name)) for layer in dest.layers)
            dest = dest._replace(layers=tuple(layers))
        return assign(caches, dest, rank)

    def for_first_release(self) -> "EngineDescription":
        """Describe the engine to a decoder that cannot encrypt, and would dial in the clear.

        An engine that encrypts has no transport for it, so it misses before it takes any blocks.
        """
        absent = dict.fromkeys(TRANSPORTS, "encrypt is set, and the decoder's kvconn is too old")
        ranks = (rank._replace(absent=absent) if rank.encrypts else rank for rank in self.ranks)
        return self._replace(ranks=tuple(ranks))


def _common_heads(dest: LayerSpec, source: LayerSpec | None) -> LayerSpec:
    """Narrow `dest` to the heads that `source` has. If it has none, `assign` will say so."""
    if source is None:
        return dest
    first = max(dest.first_head, source.first_head)
    stop = min(dest.first_head + dest.heads, source.first_head + source.heads)
    return dest._replace(first_head=first, heads=stop - first) if first < stop else dest


@wire.message("Request")
class LeaseRequest(NamedTuple):
    """A decoder's message to a prefiller's scheduler."""

    op: str
    nonce: bytes
    lease: bytes
    describe: bool = False  # Whether the reply should carry the EngineDescription.
    # A decoder that has only another prompt's ticket names its lease by these two.
    family: bytes = b""
    prompt: bytes = b""
    # With this, the reply HELD to a CLAIM or a CHECK carries the lease's ticket as it is now.
    want_ticket: bool = False
    knows_encryption: bool = False  # The decoder's release reads `Endpoint.encrypts`.

    @property
    def is_early(self) -> bool:
        """Whether this CLAIM or RELEASE comes from a decoder that has no finished ticket."""
        return self.want_ticket and bool(self.family)


@wire.message("Reply")
class LeaseReply(NamedTuple):
    """The scheduler's answer to the request that had this nonce."""

    nonce: bytes
    state: str
    seconds: float = 0.0  # How long a claim lasts unless it is renewed.
    engine: EngineDescription | None = None
    ticket: Ticket | None = None  # The answer to FIND, or to `want_ticket`.
    crowded: bool = False  # The prefiller is short of descriptors, so keep no idle socket to it.


# A claim and a load can fail in the same ways, so they share these messages.

LEASE_OVER = Failure(
    "the lease is over: the ticket was already used, or it expired", Cause.LEASE_OVER
)
NOT_DESCRIBED = Failure("the prefiller did not describe itself")


def silent(address: str, timeout: float) -> str:
    """Explain that a prefiller let the timeout pass."""
    return f"the prefiller at {address} did not answer within {timeout:g} s"


def lacking(prefiller: Endpoint, decoder: Endpoint) -> dict[str, str]:
    """Return the reason for each transport that either of the two ranks cannot use."""
    if prefiller.encrypts != decoder.encrypts:
        end = "prefiller" if prefiller.encrypts else "decoder"
        return dict.fromkeys(TRANSPORTS, f"the option encrypt is set only at the {end}")
    reasons = {}
    if prefiller.addresses:  # One of another release gives no reason for a transport that it lacks.
        unserved = [name for name in TRANSPORTS if name not in prefiller.addresses]
        reasons = dict.fromkeys(unserved, "the prefiller does not serve it")
    for name, reason in prefiller.absent.items():
        reasons[name] = f"at the prefiller, {reason}"
    for name, reason in decoder.absent.items():
        reasons[name] = f"at the decoder, {reason}"
    return reasons


def no_transport(reasons: dict[str, str]) -> str:
    """Explain that no transport can be used, given the reason for each."""
    if len(set(reasons.values())) == 1:  # A reason that all of them share is given once.
        details = reasons[TRANSPORTS[0]]
    else:
        details = "; ".join(f"not {name}: {reasons[name]}" for name in TRANSPORTS)
    return f"no transport reaches the prefiller: {details}"

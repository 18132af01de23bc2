"""What a decoder asks of a prefiller, and the answer."""

from typing import NamedTuple

from kvconn.config.options import TRANSPORTS
from kvconn.handoff.protocol.tickets import Ticket
from kvconn.net import wire
from kvconn.rank import Endpoint

CLAIM = "claim"  # take or renew a hold on the lease, named by the nonce
CHECK = "check"  # ask whether the lease still holds
FIND = "find"  # ask for the ticket of another prompt in the same family
RELEASE = "release"  # give the hold up; not answered

HELD = "held"
WRITING = "writing"  # the prefiller's GPU has not finished: ask again
GONE = "gone"

GONE_CAUSE = "the lease is over: the ticket was already used, or it expired"


def lacking(prefiller: Endpoint, decoder: Endpoint) -> dict[str, str]:
    """The back ends that one of the two does not have, and why."""
    reasons = {name: f"at the prefiller, {why}" for name, why in prefiller.absent.items()}
    return reasons | {name: f"at the decoder, {why}" for name, why in decoder.absent.items()}


def silent(address: str, timeout: float) -> str:
    return f"the prefiller at {address} did not answer within {timeout:g} s"


def no_backend(reasons: dict[str, str]) -> str:
    causes = "; ".join(f"not {name}: {reasons[name]}" for name in TRANSPORTS)
    return f"no back end reaches the prefiller: {causes}"


class EngineDescription(NamedTuple):
    model: dict[str, str]
    ranks: tuple[Endpoint, ...]
    lease_table: str


@wire.message("Request")
class LeaseRequest(NamedTuple):
    op: str
    nonce: bytes
    lease: bytes
    describe: bool = False
    family: bytes = b""  # with `prompt`, stands in for the lease while that is not known
    prompt: bytes = b""


@wire.message("Reply")
class LeaseReply(NamedTuple):
    nonce: bytes
    state: str
    seconds: float = 0.0  # how long a claim lasts unless it is renewed
    engine: EngineDescription | None = None
    ticket: Ticket | None = None

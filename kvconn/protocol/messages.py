"""What a decoder asks of a prefiller, and the answer."""

from typing import NamedTuple

from kvconn.cache.spec import CacheSpec
from kvconn.options import BACKENDS
from kvconn.protocol import wire
from kvconn.protocol.tickets import Ticket

CLAIM = "claim"  # take or renew a hold on the lease, named by the nonce
CHECK = "check"  # ask whether the lease still holds
FIND = "find"  # ask for the ticket of another prompt in the same family
RELEASE = "release"  # give the hold up; not answered

HELD = "held"
WRITING = "writing"  # the prefiller's GPU has not finished: ask again
GONE = "gone"

GONE_CAUSE = "the lease is over: the ticket was already used, or it expired"


class Endpoint(NamedTuple):
    """One rank: its cache, and its address for each back end that it serves."""

    cache: CacheSpec
    addresses: dict[str, str]
    absent: dict[str, str]  # why it cannot use each of the others
    machine: str = ""
    rdma: bool = False
    store_name: bytes = b""  # tells ranks that hold the same heads apart; empty with no store


def lacking(prefiller: Endpoint, decoder: Endpoint) -> dict[str, str]:
    """The back ends that one of the two does not have, and why."""
    reasons = {name: f"at the prefiller, {why}" for name, why in prefiller.absent.items()}
    return reasons | {name: f"at the decoder, {why}" for name, why in decoder.absent.items()}


def silent(address: str, timeout: float) -> str:
    return f"the prefiller at {address} did not answer within {timeout:g} s"


def no_backend(reasons: dict[str, str]) -> str:
    causes = "; ".join(f"not {name}: {reasons[name]}" for name in BACKENDS)
    return f"no back end reaches the prefiller: {causes}"


class Engine(NamedTuple):
    model: dict[str, str]
    ranks: tuple[Endpoint, ...]
    board: str


@wire.message("Request")
class Request(NamedTuple):
    op: str
    nonce: bytes
    lease: bytes
    describe: bool = False
    family: bytes = b""  # with `prompt`, stands in for the lease while that is not known
    prompt: bytes = b""


@wire.message("Reply")
class Reply(NamedTuple):
    nonce: bytes
    state: str
    seconds: float = 0.0  # how long a claim lasts unless it is renewed
    engine: Engine | None = None
    ticket: Ticket | None = None

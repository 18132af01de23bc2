"""The simulation finds no fault in the real code, and finds each bug that is planted there."""

import inspect
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import pytest

from kvconn.handoff.consumer import Consumer
from kvconn.handoff.lease_table import LeaseTableView
from kvconn.handoff.protocol.announcements import Announcements
from kvconn.handoff.protocol.claims import Claims
from kvconn.handoff.protocol.compatibility import Compatibility
from kvconn.handoff.protocol.leases import Leases
from kvconn.handoff.protocol.loading import SessionRules
from kvconn.handoff.protocol.streams import Streams
from kvconn.handoff.session import Source
from kvconn.handoff.session.jobs import RankPairs
from tests.simulation.clock import BrokenPromise
from tests.simulation.world import World

SEEDS = range(400)
QUICK_SEEDS = range(100)

# The faults must lead down each of these paths often, or passing would prove little.
PATHS = [
    "missed",
    "failed",
    "aborted",
    "lost with a decoder",
    "leases expired",
    "granted by the lease table",
    "copies on the model's thread",
    "confirmed by the lease table",
    "confirmed by asking",
    "one-way messages",
    "sources closed between turns",
    "messages stopped by a limit",
    "loaded with the legs at once",
    "streamed on a rank",
    "first tokens during a load",
    "preemptions",
    "steps with no room for a load",
]
RARE_PATHS = ["second tries", "stalled prefills"]


class Bug(NamedTuple):
    """A change to the source of a real method, and words of the promise that must then break."""

    method: Callable
    right: str
    wrong: str
    breaks: str


BUGS = {
    "no check after the copy": Bug(
        SessionRules._copy_and_confirm,
        right="yield from self._check_lease(lease)",
        wrong="pass",
        breaks="wrong bytes",
    ),
    "a load ends after its first slice": Bug(
        SessionRules._copy_and_confirm,
        right="if more_is_left",
        wrong="if False",
        breaks="wrong bytes",
    ),
    "a copy starts from a dead rank's mapping": Bug(
        SessionRules._load,
        right=" and source.alive()",
        wrong="",
        breaks="dead rank's memory",
    ),
    "a dead rank's mapping is trusted": Bug(
        SessionRules._confirmed_at_once,
        right="raise HungUp",
        wrong="pass",
        breaks="wrong bytes",
    ),
    "the lease table confirms a copy from a dead rank": Bug(
        Source.confirms,
        right=" and self._readers_alive()",
        wrong="",
        breaks="wrong bytes",
    ),
    "any lease in the table's slot counts": Bug(
        LeaseTableView.holds,
        right="listed == lease and ",
        wrong="",
        breaks="wrong bytes",
    ),
    "the prompt is not compared": Bug(
        Claims.open,
        right="claim = Claim(",
        wrong="prompt = ticket.prompt; claim = Claim(",
        breaks="wrong first token",
    ),
    "the model is not compared": Bug(
        Compatibility._compare,
        right="ticket.model != self._digest",
        wrong="False",
        breaks="wrong first token",
    ),
    "a grant before the KV is written": Bug(
        Leases._claim,
        right="not lease.readable()",
        wrong="False",
        breaks="wrong bytes",
    ),
    "a lease is published before its KV is written": Bug(
        Leases.offer,
        right="if lease.readable()",
        wrong="if True",
        breaks="wrong bytes",
    ),
    "another prompt's ticket is granted from the lease table": Bug(
        Claims.open,
        right="elif ticket.prompt != prompt:",
        wrong="elif ticket.prompt != prompt and not in_lease_table:",
        breaks="wrong first token",
    ),
    "an ended lease is found through its family": Bug(
        Leases._end,
        right="self._find_in_family(ticket.family, ticket.prompt) is lease",
        wrong="False",
        breaks="revived",
    ),
    "a check says that any lease holds": Bug(
        Leases.handle,
        right="nonce, GONE)",
        wrong="nonce, HELD if request.op == 'check' else GONE)",
        breaks="revived",
    ),
    "blocks are freed while the lease table lists them": Bug(
        Leases._end,
        right="self._table.remove(ticket.lease)",
        wrong="pass",
        breaks="while in the lease table",
    ),
    "anyone's release ends a lease": Bug(
        Leases._release,
        right="if not lease.claims",
        wrong="if True",
        breaks="cut short",
    ),
    "a claim does not extend the lease": Bug(
        Leases._claim,
        right="lease.deadline = now + self._seconds",
        wrong="pass",
        breaks="cut short",
    ),
    "no expiry": Bug(
        Leases._expire,
        right="now < self._next_expiry",
        wrong="True",
        breaks="outlived",
    ),
    "an end is reported again": Bug(
        Leases.take_outcomes,
        right="self._ended = {}",
        wrong="self._ended = dict(list(ended.items())[-1:])",
        breaks="reported twice",
    ),
    "a claim never times out": Bug(
        Claims.tick,
        right="now >= claim.answer_by",
        wrong="False",
        breaks="waited too long",
    ),
    "a waiting decoder does not renew": Bug(
        Claims._receive_claim_reply,
        right="now + reply.seconds / RENEWALS_PER_LEASE",
        wrong="math.inf",
        breaks="with no fault",
    ),
    "a release is not sent": Bug(
        Claims._release,
        right="self._send(RELEASE, claim, ticket)",
        wrong="pass",
        breaks="expired with no fault",
    ),
    "a one-way claim is never renewed": Bug(
        Claims.open,
        right="self._send_at(claim, now)",
        wrong="pass",
        breaks="with no fault",
    ),
    "a rejection leaves the family held": Bug(
        Leases._release,
        right="list(family_leases.values())",
        wrong="[]",
        breaks="expired with no fault",
    ),
    "empty families are kept": Bug(
        Leases._end,
        right="if not family_leases",
        wrong="if False",
        breaks="_families still holds",
    ),
    "nonces are kept": Bug(
        Claims.close,
        right="del self._by_nonce[claim.nonce]",
        wrong="pass",
        breaks="_by_nonce still holds",
    ),
    # The legs at once, and streaming.
    "one layer group's mark counts for all": Bug(
        Streams.mark_layers,
        right="for index in layer_groups",
        wrong="for index in range(self._layer_groups)",
        breaks="wrong bytes",
    ),
    "all layers are read as far as the first has come": Bug(
        RankPairs._written_rows,
        right="progress.written[part.layer_group]",
        wrong="max(progress.written)",
        breaks="wrong bytes",
    ),
    "one rank's progress counts for another": Bug(
        RankPairs._written_rows,
        right="job.progress.get(self.peer)",
        wrong="max(job.progress.values(), default=None)",
        breaks="wrong bytes",
    ),
    "a whole pair is read although its parts differ": Bug(
        RankPairs._unread,
        right="first = min(firsts)",
        wrong="first = max(firsts); firsts = {first}",
        breaks="never came to rest",
    ),
    "a stream ends with its prefill, whatever is left": Bug(
        SessionRules._follow,
        right="None if more_is_left else source",
        wrong="source",
        breaks="wrong bytes",
    ),
    "a stream that is all written needs no check": Bug(
        SessionRules._follow,
        right="seconds = self._timeout / SENDS_PER_TIMEOUT",
        wrong="seconds = 0.1\n    if not ticket_first and not status.needs_ticket: return source",
        breaks="wrong bytes",
    ),
    "a preempted request keeps its lease": Bug(
        Announcements.interrupt,
        right="announcement.ticket._replace(lease=new_lease)",
        wrong="announcement.ticket",
        breaks="wrong bytes",
    ),
    "a load waits for a stalled prefill for ever": Bug(
        SessionRules._load_stream,
        right="raise _STALLED.as_error()",
        wrong="pass",
        breaks="stalled prefill",
    ),
    "a claim waits for a stalled engine for ever": Bug(
        Announcements.handle,
        right="now >= self._stepped_at + self._stall_seconds",
        wrong="False",
        breaks="stalled engine",
    ),
    "a claim waits for a request that never comes": Bug(
        Claims._receive_early_reply,
        right="now >= claim.arrive_by",
        wrong="False",
        breaks="never came to rest",
    ),
    "a rank keeps the streams that have ended": Bug(
        Streams.end,
        right="self._open.pop(lease, None)",
        wrong="pass",
        breaks="open stream",
    ),
    "an aborted prefill stays announced": Bug(
        Announcements.withdraw,
        right="self._end(announcement, now)",
        wrong="pass",
        breaks="still holds",
    ),
    "the finished lease gets a new id": Bug(
        Announcements.offer,
        right="lease=announced.lease,",
        wrong="lease=announced.lease[:-1] + b'!',",
        breaks="with no fault",
    ),
    "a refused call is offered all the same": Bug(
        Announcements._release,
        right="self._closed_until[name] = now + self._seconds\n        self._release_call",
        wrong="self._release_call",
        breaks="expired with no fault",
    ),
    "the first token is taken from an unfinished ticket": Bug(
        Consumer.first_token,
        right="None if claim.ticket.unfinished else ",
        wrong="",
        breaks="wrong first token",
    ),
    "the finished ticket loses its first token": Bug(
        Announcements.offer,
        right="family=announced.family",
        wrong="family=announced.family, first_token=announced.first_token",
        breaks="wrong first token",
    ),
}


def plant(bug, monkeypatch):
    method = bug.method
    source = textwrap.dedent(inspect.getsource(method))
    assert bug.right in source, f"{method.__qualname__} has changed; plant this bug anew"
    defined = {}
    exec(source.replace(bug.right, bug.wrong), method.__globals__, defined)
    class_name, method_name = method.__qualname__.split(".")
    monkeypatch.setattr(method.__globals__[class_name], method_name, defined[method_name])


def broken_promises():
    for seed in SEEDS:
        try:
            World(seed).run()
        except BrokenPromise as error:
            yield str(error)
        except KeyError:
            pass  # A planted bug may also crash the code, which does not count as catching it.


@pytest.mark.parametrize(
    "seeds", [QUICK_SEEDS, pytest.param(SEEDS, marks=pytest.mark.slow)], ids=["quick", "all"]
)
def test_the_promises_hold_under_faults(seeds):
    counts = Counter()
    for seed in seeds:
        try:
            counts.update(World(seed).run())
        except Exception as error:
            error.add_note(f"python -m tests.simulation --first {seed} --seeds 1")
            raise
    assert counts["loaded"] > counts["requests"] / 2
    for path in PATHS:
        assert counts[path] > len(seeds) / 4, path
    for path in RARE_PATHS:
        assert counts[path] > len(seeds) / 20, path


def test_a_seed_repeats_exactly():
    first = [World(seed).run() for seed in range(10)]
    second = [World(seed).run() for seed in range(10)]
    assert first == second
    assert first[0] != first[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    bug = BUGS[name]
    plant(bug, monkeypatch)
    assert any(bug.breaks in broken for broken in broken_promises())

import contextlib
import inspect
import textwrap
from collections import Counter

import pytest

from kvconn.handoff.lease_table import LeaseTableView
from kvconn.handoff.protocol.claims import Claims
from kvconn.handoff.protocol.leases import Leases
from tests.simulation.clock import Broken
from tests.simulation.rank import Rank
from tests.simulation.world import World

SEEDS = range(400)

# Each is a method, a piece of its source, what takes its place, and the promise that then breaks.
BUGS = {
    "no check after the copy": (
        *(Rank._read, "yield from self._check(thread, ticket)", "pass"),
        "wrong bytes",
    ),
    "a dead rank's mapping is trusted": (Rank._read, "raise HungUp", "pass", "wrong bytes"),
    "the board is not asked whose lease it is": (
        *(LeaseTableView.holds, "posted == lease and ", ""),
        "wrong bytes",
    ),
    "the prompt is not compared": (
        *(Claims.open, "(nonce, ticket, prompt,", "(nonce, ticket, ticket.prompt,"),
        "wrong bytes",
    ),
    "the model is not compared": (
        *(Claims._compare, "ticket.model != self._digest", "False"),
        "wrong bytes",
    ),
    "a grant before the KV is written": (
        *(Leases.handle, "not lease.written()", "False"),
        "wrong bytes",
    ),
    "a post before the KV is written": (Leases.grant, "if lease.written()", "if 1", "wrong bytes"),
    "a sibling's ticket is granted from the board": (
        *(Claims.open, "claim.foreign or ", ""),
        "wrong bytes",
    ),
    "an ended lease is found through its family": (
        *(Leases._end, "family.get(lease.ticket.prompt) is lease", "False"),
        "revived",
    ),
    "a check says that any lease holds": (
        *(Leases.handle, "nonce, GONE)", "nonce, GONE if request.op != 'check' else HELD)"),
        "revived",
    ),
    "blocks are freed before withdrawal from the board": (
        *(Leases._end, "self._notices.withdraw(key)", "pass"),
        "on the board",
    ),
    "anyone's release ends a lease": (
        *(Leases.handle, "if not one.holders", "if True"),
        "cut short",
    ),
    "a claim does not extend the lease": (
        *(Leases.handle, "lease.deadline = now + self._seconds", "pass"),
        "cut short",
    ),
    "no expiry": (Leases._expire, "now < self._next_expiry", "True", "outlived"),
    "an end is reported again": (
        *(Leases.take_ended, "self._ended, []", "self._ended, self._ended[-1:]"),
        "reported twice",
    ),
    "a claim never times out": (Claims.tick, "now >= claim.answer_by", "False", "waited too long"),
    "a waiting decoder does not renew": (
        *(Claims.receive, "now + reply.seconds / 3", "math.inf"),
        "with no fault",
    ),
    "a release is not sent": (
        *(Claims._release, "self._send(RELEASE, claim, ticket)", "pass"),
        "expired with no fault",
    ),
    "a claim that a note made is never renewed": (
        *(Claims.open, "self._send_at(claim, now)", "pass"),
        "with no fault",
    ),
    "a rejection leaves the family held": (
        *(Leases.handle, "list(family.values())", "[]"),
        "expired with no fault",
    ),
    "empty families are kept": (Leases._end, "if not family", "if False", "_families still holds"),
    "nonces are kept": (
        *(Claims.close, "del self._by_nonce[claim.nonce]", "pass"),
        "_by_nonce still holds",
    ),
}


def plant(monkeypatch, method, right, wrong):
    source, scope = textwrap.dedent(inspect.getsource(method)), {}
    assert right in source, f"{method.__qualname__} has changed; plant this bug anew"
    exec(source.replace(right, wrong), method.__globals__, scope)
    owner, name = method.__qualname__.split(".")
    monkeypatch.setattr(method.__globals__[owner], name, scope[name])


def breaches():
    for seed in SEEDS:
        # A planted bug may also crash, but that does not count as catching it.
        with contextlib.suppress(KeyError):
            try:
                World(seed).run()
            except Broken as error:
                yield seed, str(error)


def test_the_promises_hold_under_faults():
    tally = Counter()
    for seed in SEEDS:
        try:
            tally.update(World(seed).run())
        except Exception as error:
            error.add_note(f"python -m tests.simulation --first {seed} --seeds 1")
            raise
    assert tally["loaded"] > tally["requests"] / 2
    for path in (
        *("missed", "failed", "aborted", "lost with a decoder", "leases expired"),
        *("granted by the board", "confirmed by the board", "confirmed by a check", "notes read"),
    ):
        assert tally[path] > len(SEEDS) / 4, path


def test_a_seed_repeats_exactly():
    first, second = ([World(seed).run() for seed in range(10)] for _ in range(2))
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    *change, broken = BUGS[bug]
    plant(monkeypatch, *change)
    assert any(broken in breach for _, breach in breaches())

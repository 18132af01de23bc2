"""Which upstreams the proxy has, and which of them gets a request.

An upstream gets into the pool in one of two ways. An operator names it, with a flag or with
`kvconn proxy join`, and then it stays until `kvconn proxy leave`. Or it has "members", and stays
for as long as any of them does. Each process of the engine that announces itself every few seconds
is a member. So is each DNS name that has the engine's address, until a lookup says otherwise.

    Notice   Sent by    Effect
    join     member     The member is added, or renewed for FORGET_SECONDS.
    leave    member     The member is removed.
    leave    operator   The upstream is no longer named, and its present members are dismissed:
                        they no longer count, for as long as they stay.
    join     operator   Dismissed members count again. If there are none, the upstream is named.

A request goes to the upstream with the fewest open calls. One that probably has the start of the
prompt in its prefix cache is preferred, up to a point.
"""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconn.net.registration import DECODE, JOIN, PREFILL, ROLES, Notice
from kvconn.proxy import ProxySettings
from kvconn.proxy.affinity import Prompt
from kvconn.proxy.client import UpstreamClient
from kvconn.proxy.dns import DnsName
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.monitor import HealthMonitor
from kvconn.proxy.upstream import Upstream

log = logging.getLogger(__name__)

MAX_UPSTREAMS = 1024
FORGET_SECONDS = 30.0
EXPIRY_INTERVAL_SECONDS = 1.0

AFFINITY_CALLS = 3  # A prefiller that has seen all of a prompt may be this many calls busier.
# For a smaller match, such as a short system prompt, spreading the work is worth more.
MIN_MATCH = 0.25
# The decoder that holds the most of a prompt may also be this many times as busy. Its calls last
# for a whole answer, so their number is far larger than a prefiller's, and varies more.
DECODER_AFFINITY_FACTOR = 1.5


# The ways in which an upstream joins, as `kvconn fleet` shows them.
BY_FLAG = "flag"
BY_COMMAND = "command"
BY_ANNOUNCEMENT = "announcement"
BY_DNS = "dns"


class Membership(NamedTuple):
    """An upstream, and the ways in which it has joined. With none, it has left."""

    upstream: Upstream
    joined_by: list[str]


class _PoolKey(NamedTuple):
    """An engine that has both roles is two upstreams."""

    role: str
    url: str


@dataclass(eq=False)
class _PoolEntry:
    """An upstream, and the reasons why it is in the pool."""

    upstream: Upstream
    monitor: HealthMonitor
    named_by: str | None = None  # BY_FLAG or BY_COMMAND, if an operator has named it.
    # When each last announced itself. A DNS name does not expire, so its time is infinite.
    members: dict[str | DnsName, float] = field(default_factory=dict)
    dismissed: set[str | DnsName] = field(default_factory=set)

    @property
    def joined(self) -> bool:
        """Whether the upstream may be given new requests."""
        return bool(self.named_by or self.members.keys() - self.dismissed)

    @property
    def joined_by(self) -> list[str]:
        members = self.members.keys() - self.dismissed
        ways = {BY_DNS if isinstance(member, DnsName) else BY_ANNOUNCEMENT for member in members}
        if self.named_by:
            ways.add(self.named_by)
        return sorted(ways)

    @property
    def in_use(self) -> bool:
        """Whether anything still refers to the upstream."""
        return bool(self.named_by or self.members or self.upstream.load)


class Balancer:
    """The pool of upstreams, with a health monitor for each. The event loop owns it."""

    def __init__(self, client: UpstreamClient, settings: ProxySettings) -> None:
        self._client = client
        self._settings = settings
        self._pool: dict[_PoolKey, _PoolEntry] = {}
        self._joined: dict[str, list[_PoolEntry]] = {role: [] for role in ROLES}
        for url in settings.prefill:
            self._find_or_add(_PoolKey(PREFILL, url)).named_by = BY_FLAG
        for url in settings.decode:
            self._find_or_add(_PoolKey(DECODE, url)).named_by = BY_FLAG
        self._refresh_joined()
        self.dns_names = [
            DnsName(role, url, self._follow_dns)
            for role, urls in ((PREFILL, settings.prefill_dns), (DECODE, settings.decode_dns))
            for url in dict.fromkeys(urls)
        ]
        self._expiry_task = asyncio.create_task(self._expire_members())

    @property
    def upstreams(self) -> list[Upstream]:
        """The upstreams that have joined, and those that have left but still have open calls."""
        entries = self._pool.values()
        return [entry.upstream for entry in entries if entry.joined or entry.upstream.calls]

    def memberships(self) -> list[Membership]:
        """Describe those upstreams, and also those whose members an operator has dismissed."""
        entries = self._pool.values()
        return [Membership(entry.upstream, entry.joined_by) for entry in entries if entry.in_use]

    def count_joined(self, role: str) -> int:
        return len(self._joined[role])

    def count_healthy(self, role: str) -> int:
        return sum(entry.upstream.healthy for entry in self._joined[role])

    def choose_prefiller(self, prompt: Prompt, failed: Collection[Upstream]) -> Upstream | None:
        """Choose a healthy prefiller that is not in `failed`."""
        loads: dict[Upstream, float] = {
            upstream: upstream.load
            for upstream in self._candidates(PREFILL, failed)
            if upstream.healthy
        }
        if len(loads) > 1:
            for upstream in loads:
                loads[upstream] -= AFFINITY_CALLS * _fraction_held(upstream, prompt)
        return _choose(loads)

    def note_prefill(self, prefiller: Upstream, prompt: Prompt) -> None:
        """Note that `prefiller` gets this prompt, unless it is the only one that could."""
        if self.count_joined(PREFILL) > 1:
            prefiller.known.prefixes.add(prompt)

    def choose_decoder(
        self, prompt: Prompt | None, failed: Collection[Upstream]
    ) -> Upstream | None:
        """Choose a decoder that is not in `failed`, and favour one that holds `prompt`, if given.

        A request can do without a prefiller but not without a decoder. So a decoder that failed
        its last check is still a last resort, since it may be back. A silent or a draining one is
        not, since the request would only hang there or be refused.
        """
        loads: dict[Upstream, float] = {
            upstream: upstream.load
            for upstream in self._candidates(DECODE, failed)
            if upstream.healthy or upstream.last_resort
        }
        if prompt and len(loads) > 1:
            # A conversation's turns may differ only a little from a prefix that all decoders have.
            # So the decoders that hold the most get the whole preference, and the others none.
            fractions = {upstream: _fraction_held(upstream, prompt) for upstream in loads}
            most = max(fractions.values())
            for upstream, fraction in fractions.items():
                if fraction and fraction == most:
                    loads[upstream] = upstream.load / DECODER_AFFINITY_FACTOR - AFFINITY_CALLS
        return _choose(loads)

    def apply(self, notice: Notice) -> None:
        """Carry out a notice whose signature has been checked, as in the module's table."""
        key = _PoolKey(notice.role, notice.url)
        if notice.action == JOIN:
            self._join(key, notice.member)
        else:
            self._leave(key, notice.member)
        # Most notices only renew a member, and then the lists need no rebuilding.
        entry = self._pool.get(key)
        if entry and entry.joined != (entry in self._joined[key.role]):
            self._refresh_joined()

    def close(self) -> None:
        self._expiry_task.cancel()
        for name in self.dns_names:
            name.stop()
        for entry in self._pool.values():
            entry.monitor.stop()

    def _candidates(self, role: str, failed: Collection[Upstream]) -> list[Upstream]:
        return [entry.upstream for entry in self._joined[role] if entry.upstream not in failed]

    def _follow_dns(self, name: DnsName) -> None:
        """Make the name a member of exactly those upstreams whose addresses it has."""
        urls = name.engine_urls
        for key, entry in self._pool.items():
            if key.url not in urls:
                entry.members.pop(name, None)
                entry.dismissed.discard(name)  # Another engine may get the address later.
        keys = [_PoolKey(name.role, url) for url in sorted(urls)]
        for key in keys:
            if self._has_room_for(key):
                self._find_or_add(key).members[name] = math.inf
        name.left_out = sum(key not in self._pool for key in keys)
        self._refresh_joined()

    def _has_room_for(self, key: _PoolKey) -> bool:
        return key in self._pool or len(self._pool) < MAX_UPSTREAMS

    def _join(self, key: _PoolKey, member: str) -> None:
        if not self._has_room_for(key):
            raise ProxyError(409, f"it has {MAX_UPSTREAMS} engines, which is the most")
        entry = self._find_or_add(key)
        if member:
            entry.members[member] = time.monotonic()
        elif entry.dismissed & entry.members.keys():
            entry.dismissed.clear()
        else:
            entry.named_by = entry.named_by or BY_COMMAND

    def _leave(self, key: _PoolKey, member: str) -> None:
        entry = self._pool.get(key)
        if member:
            if entry:
                entry.members.pop(member, None)
            return
        if not (entry and entry.joined):
            raise ProxyError(404, f"it has no {key.role} engine {key.url}")
        entry.named_by = None
        entry.dismissed = set(entry.members)

    def _find_or_add(self, key: _PoolKey) -> _PoolEntry:
        if key not in self._pool:
            upstream = Upstream(key.role, key.url)
            monitor = HealthMonitor(upstream, self._client, self._settings)
            self._pool[key] = _PoolEntry(upstream, monitor)
        return self._pool[key]

    def _refresh_joined(self) -> None:
        """Rebuild the lists that requests choose from, and log who has joined or left."""
        for role in ROLES:
            joined = [
                entry for key, entry in self._pool.items() if key.role == role and entry.joined
            ]
            for entry in set(joined).symmetric_difference(self._joined[role]):
                log.info("%s has %s", entry.upstream, "joined" if entry in joined else "left")
            self._joined[role] = joined

    async def _expire_members(self) -> None:
        """Forget members that stopped announcing, and drop upstreams that nothing refers to."""
        while True:
            await asyncio.sleep(EXPIRY_INTERVAL_SECONDS)
            cutoff = time.monotonic() - FORGET_SECONDS
            for key, entry in list(self._pool.items()):
                entry.members = {
                    member: heard for member, heard in entry.members.items() if heard > cutoff
                }
                if not entry.in_use:
                    del self._pool[key]
                    entry.monitor.stop()
            self._refresh_joined()


def _fraction_held(upstream: Upstream, prompt: Prompt) -> float:
    """Return how much of the prompt the upstream probably holds, or 0 if under MIN_MATCH."""
    held_tokens = upstream.known.prefixes.match(prompt).held_tokens
    if held_tokens <= MIN_MATCH * prompt.tokens:
        return 0
    return held_tokens / prompt.tokens


def _choose(loads: Mapping[Upstream, float]) -> Upstream | None:
    """Prefer health, then no recent error, then the least load. Equals take turns."""
    now = time.monotonic()

    def sort_key(upstream: Upstream) -> tuple[bool, bool, float, float]:
        avoided = upstream.avoid_until > now
        return not upstream.healthy, avoided, loads[upstream], upstream.last_chosen

    return min(loads, key=sort_key, default=None)

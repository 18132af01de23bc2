"""Which upstreams the proxy has, and which of them gets a request.

An upstream gets into the pool in one of two ways. An operator names it, with a flag or with
`kvconn proxy join`, and then it stays until `kvconn proxy leave`. Or the engine announces itself
every few seconds. Each of its processes that does so is a "member", and the upstream stays for as
long as any member does.

    Notice   Sent by    Effect
    join     member     The member is added, or renewed for FORGET_SECONDS.
    leave    member     The member is removed.
    leave    operator   The upstream is no longer named, and its present members are dismissed:
                        their announcements no longer count.
    join     operator   Dismissed members count again. If there are none, the upstream is named.

A request goes to the upstream with the fewest open calls. A prefiller that probably has the start
of the prompt in its prefix cache is preferred, up to a point.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconn.net.registration import DECODE, JOIN, PREFILL, ROLES, Notice
from kvconn.proxy import ProxySettings
from kvconn.proxy.client import UpstreamClient
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.upstream import HealthMonitor, Upstream

log = logging.getLogger(__name__)

MAX_UPSTREAMS = 1024
FORGET_SECONDS = 30.0
EXPIRY_INTERVAL_SECONDS = 1.0

AFFINITY_CALLS = 3  # A prefiller that has seen all of a prompt may be this many calls busier.
# For a smaller match, such as a short system prompt, spreading the work is worth more.
MIN_MATCH = 0.25
MIN_PREFIX_STEP_BYTES = 64
MAX_PREFIX_BYTES = 1 << 20
MAX_RECENT_PREFIXES = 1 << 15  # For each prefiller.

# The hashes of ever longer prefixes of one prompt, each with the fraction of it that they cover.
PrefixHashes = dict[int, float]


def hash_prefixes(scope: Hashable, prompt: bytes) -> PrefixHashes:
    """Hash the prefixes of `prompt`. Prompts under different scopes have no hash in common.

    Each prefix is an eighth longer than the one before, so even a long prompt has few.
    """
    hashes: PrefixHashes = {}
    size = min(len(prompt), MAX_PREFIX_BYTES)
    prefix_hash = hash(scope)
    start = 0
    stop = MIN_PREFIX_STEP_BYTES
    while stop <= size:
        prefix_hash = hash((prefix_hash, prompt[start:stop]))
        hashes[prefix_hash] = stop / size
        start = stop
        stop += max(MIN_PREFIX_STEP_BYTES, start // 8)
    return hashes


class RecentPrefixes:
    """The prefixes that one prefiller was sent most recently. The event loop owns it.

    The proxy has no tokenizer and cannot see an engine's prefix cache, so this is a guess at it.
    """

    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()  # Least recently sent first.

    def match(self, prompt: PrefixHashes) -> float:
        """Return the fraction of the prompt that was sent before, or 0 if it is under MIN_MATCH."""
        for prefix_hash, fraction in reversed(prompt.items()):
            if fraction < MIN_MATCH:
                break
            if prefix_hash in self._hashes:
                return fraction
        return 0

    def add(self, prompt: PrefixHashes) -> None:
        for prefix_hash in prompt:
            self._hashes[prefix_hash] = None
            self._hashes.move_to_end(prefix_hash)
        while len(self._hashes) > MAX_RECENT_PREFIXES:
            self._hashes.popitem(last=False)


class _PoolKey(NamedTuple):
    """An engine that has both roles is two upstreams."""

    role: str
    url: str


@dataclass(eq=False)
class _PoolEntry:
    """An upstream, the reasons why it is in the pool, and what it has been sent."""

    upstream: Upstream
    monitor: HealthMonitor
    named: bool = False
    members: dict[str, float] = field(default_factory=dict)  # When each last announced itself.
    dismissed: set[str] = field(default_factory=set)
    recent_prefixes: RecentPrefixes = field(default_factory=RecentPrefixes)
    last_chosen: float = 0.0

    @property
    def joined(self) -> bool:
        """Whether the upstream may be given new requests."""
        return self.named or bool(self.members.keys() - self.dismissed)


class Balancer:
    """The pool of upstreams, with a health monitor for each. The event loop owns it."""

    def __init__(self, client: UpstreamClient, settings: ProxySettings) -> None:
        self._client = client
        self._settings = settings
        self._pool: dict[_PoolKey, _PoolEntry] = {}
        self._joined: dict[str, list[_PoolEntry]] = {role: [] for role in ROLES}
        for url in settings.prefill:
            self._find_or_add(_PoolKey(PREFILL, url)).named = True
        for url in settings.decode:
            self._find_or_add(_PoolKey(DECODE, url)).named = True
        self._refresh_joined()
        self._expiry_task = asyncio.create_task(self._expire_members())

    @property
    def upstreams(self) -> list[Upstream]:
        """The upstreams that have joined, and those that have left but still have open calls."""
        entries = self._pool.values()
        return [entry.upstream for entry in entries if entry.joined or entry.upstream.calls]

    def count_joined(self, role: str) -> int:
        return len(self._joined[role])

    def count_healthy(self, role: str) -> int:
        return sum(entry.upstream.healthy for entry in self._joined[role])

    def choose_prefiller(
        self, prompt: PrefixHashes, tried: Collection[Upstream]
    ) -> Upstream | None:
        """Choose a healthy prefiller that is not in `tried`, and note that it gets this prompt."""
        candidates = [
            entry
            for entry in self._joined[PREFILL]
            if entry.upstream.healthy and entry.upstream not in tried
        ]
        if not candidates:
            return None
        chosen = _choose(candidates, prompt)
        chosen.recent_prefixes.add(prompt)
        return chosen.upstream

    def choose_decoder(self, tried: Collection[Upstream]) -> Upstream | None:
        """Choose a decoder that is not in `tried`.

        A request can do without a prefiller but not without a decoder. So a decoder that failed
        its last check is still a last resort, since it may be back. A silent one is not, since
        the request would only hang there.
        """
        candidates = [
            entry
            for entry in self._joined[DECODE]
            if (entry.upstream.healthy or not entry.upstream.silent) and entry.upstream not in tried
        ]
        if not candidates:
            return None
        return _choose(candidates, prompt={}).upstream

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
        for entry in self._pool.values():
            entry.monitor.stop()

    def _join(self, key: _PoolKey, member: str) -> None:
        if key not in self._pool and len(self._pool) >= MAX_UPSTREAMS:
            raise ProxyError(409, f"it has {MAX_UPSTREAMS} engines, which is the most")
        entry = self._find_or_add(key)
        if member:
            entry.members[member] = time.monotonic()
        elif entry.dismissed & entry.members.keys():
            entry.dismissed.clear()
        else:
            entry.named = True

    def _leave(self, key: _PoolKey, member: str) -> None:
        entry = self._pool.get(key)
        if member:
            if entry:
                entry.members.pop(member, None)
            return
        if not (entry and entry.joined):
            raise ProxyError(404, f"it has no {key.role} engine {key.url}")
        entry.named = False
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
                if not (entry.named or entry.members or entry.upstream.calls):
                    del self._pool[key]
                    entry.monitor.stop()
            self._refresh_joined()


def _choose(candidates: Sequence[_PoolEntry], prompt: PrefixHashes) -> _PoolEntry:
    """Prefer health, then no recent error, then the least load. Equals take turns."""
    now = time.monotonic()

    def sort_key(entry: _PoolEntry) -> tuple[bool, bool, float, float]:
        upstream = entry.upstream
        avoided = upstream.avoid_until > now
        load = len(upstream.calls) - AFFINITY_CALLS * entry.recent_prefixes.match(prompt)
        return not upstream.healthy, avoided, load, entry.last_chosen

    chosen = min(candidates, key=sort_key)
    chosen.last_chosen = now
    return chosen

"""Which engines of one role a request may still be sent to.

The request itself may be what crashes engines, so it must not reach them all. Every call counts,
whether it failed, was answered, or was ended by the proxy. The one exception is a call that
provably never started, because the engine refused the connection or said that it is draining.
"""

from collections.abc import Collection

from kvconn.proxy.balancer import Balancer
from kvconn.proxy.upstream import Upstream

MAX_ENGINES = 2  # Of each role.


class Tries:
    """One request's calls to the engines of one role. The event loop owns it."""

    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._called: list[Upstream] = []  # An engine is listed once for each call.
        self._failed: set[Upstream] = set()

    def excluded(self) -> Collection[Upstream]:
        """Return the engines that the request must not be sent to."""
        called = set(self._called)
        if len(called) < MAX_ENGINES:
            return self._failed
        return self._failed | (set(self._balancer.upstreams) - called)

    def note_call(self, upstream: Upstream) -> None:
        self._called.append(upstream)

    def note_failed(self, upstream: Upstream, started: bool = True) -> None:
        """Note that the latest call to `upstream` did not serve the request."""
        self._failed.add(upstream)
        if not started:
            self._called.remove(upstream)

    def allow_again(self, upstream: Upstream) -> None:
        self._failed.discard(upstream)

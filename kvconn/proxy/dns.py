"""Finding engines through a DNS name that has an address for each, as a headless Service does.

The system's resolver does the lookups, so /etc/hosts and the search domains apply. IPv4 and IPv6
are looked up separately, because a lookup of both succeeds with half of the addresses when one of
its two queries fails.

    Answer to a lookup                Effect on the addresses of that IP version
    some addresses                    They replace the earlier ones.
    no such name, or no addresses     The earlier ones are dropped, if the last lookup said so too.
    a failure, or no answer yet       The earlier ones stay.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from kvconn.config.urls import join_host_port
from kvconn.errors import TransferError
from kvconn.executor import Executor

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 2.0

# With these, the resolver has answered, and its answer is that there is no address.
_EMPTY_ANSWERS = (socket.EAI_NONAME, socket.EAI_NODATA, socket.EAI_ADDRFAMILY)


@dataclass
class _Lookups:
    """What the lookups of one IP version have found."""

    family: socket.AddressFamily
    addresses: frozenset[str] = frozenset()
    answered: bool = False  # Whether any lookup has ended.
    was_empty: bool = False  # Whether the last one found no address.
    failure: str | None = None  # Why the last one failed.


class DnsName:
    """A URL whose host name stands for many engines, and the tasks that look it up until `stop`.

    It calls `on_lookup` with itself after each lookup. The event loop owns it. The lookups block,
    so they run on threads of their own, where a slow one delays no other name and no connection.
    """

    def __init__(self, role: str, url: str, on_lookup: Callable[["DnsName"], None]) -> None:
        self.role = role
        self.url = url
        self.left_out = 0  # The engines for which the proxy has no room. `on_lookup` sets it.
        self._parts = urlsplit(url)
        self._host = self._parts.hostname or ""
        self._on_lookup = on_lookup
        self._logged_problem: str | None = None
        self._lookups = [_Lookups(socket.AF_INET), _Lookups(socket.AF_INET6)]
        self._executor = Executor("kvconn-dns", threads=len(self._lookups))
        self._tasks = [asyncio.create_task(self._watch(lookups)) for lookups in self._lookups]

    @property
    def engine_urls(self) -> set[str]:
        """This URL with each of the name's addresses in place of the name."""
        return {
            self._parts._replace(netloc=join_host_port(address, self._parts.port or 0)).geturl()
            for lookups in self._lookups
            for address in lookups.addresses
        }

    @property
    def problem(self) -> str | None:
        """Why the name gives no engines, or why those that it gives may be out of date."""
        in_use = [lookups for lookups in self._lookups if lookups.addresses]
        for lookups in in_use or self._lookups:
            if lookups.failure:
                return f"its lookup failed: {lookups.failure}"
        if self.left_out:
            return f"the proxy is full, and leaves out {self.left_out} of its addresses"
        if in_use:
            return None
        if all(lookups.answered for lookups in self._lookups):
            return "it has no addresses"
        return "the resolver has not answered yet"

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._executor.close()

    async def _watch(self, lookups: _Lookups) -> None:
        while True:
            await self._look_up(lookups)
            self._on_lookup(self)
            self._log_change()
            await asyncio.sleep(INTERVAL_SECONDS)

    async def _look_up(self, lookups: _Lookups) -> None:
        call = self._executor.submit(_resolve, self._host, lookups.family)
        try:
            addresses = await asyncio.wrap_future(call)
        except (OSError, UnicodeError, TransferError) as error:
            lookups.failure = getattr(error, "strerror", None) or str(error)
            lookups.was_empty = False
        else:
            # One empty answer is not enough. If a query with a search domain fails, the resolver
            # may go on to the bare name, and report that this does not exist.
            if addresses or lookups.was_empty:
                lookups.addresses = addresses
            lookups.failure = None
            lookups.was_empty = not addresses
        lookups.answered = True

    def _log_change(self) -> None:
        problem = self.problem
        if problem == self._logged_problem or not all(each.answered for each in self._lookups):
            return
        self._logged_problem = problem
        if problem:
            log.warning("the DNS name %s: %s", self._host, problem)
        else:
            log.info("the DNS name %s resolves", self._host)


def _resolve(host: str, family: socket.AddressFamily) -> frozenset[str]:
    """Return the host's addresses of one IP version, which may be none. This blocks."""
    try:
        results = socket.getaddrinfo(host, None, family, socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _EMPTY_ANSWERS:
            return frozenset()
        raise
    return frozenset(str(socket_address[0]) for *_, socket_address in results)

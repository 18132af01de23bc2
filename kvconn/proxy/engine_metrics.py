"""GET /metrics/engines: every engine's own metrics on one page, labelled with role and url.

No engine's call waits for another's answer. But the calls begin one at a time, and the pages are
parsed one at a time, in slices. So one turn of the event loop does only a little of this work.
"""

import asyncio
import logging
from collections.abc import Iterable
from typing import NamedTuple

from aiohttp import web

from kvconn.proxy import exposition
from kvconn.proxy.calls import Services
from kvconn.proxy.client import CALL_ERRORS, PROBE_HEADERS, describe_error
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.exposition import Family, Page
from kvconn.proxy.metrics import CONTENT_TYPE, PREFIX
from kvconn.proxy.upstream import Upstream

log = logging.getLogger(__name__)

PATH = "/metrics/engines"
SCRAPED = f"{PREFIX}engine_scraped"
BOTH_ROLES = "both"

FETCH_SECONDS = 4.0  # For one engine's page.
SCRAPE_SECONDS = 8.0  # For all of them. Prometheus waits for 10 s by default.
SEND_SECONDS = 30.0
MAX_SCRAPES = 4
MAX_PAGE_BYTES = 8 << 20
MAX_TOTAL_BYTES = 128 << 20  # For the pages that wait to be parsed, and again for the merged one.
MAX_TOTAL_FAMILIES = 2 * exposition.MAX_FAMILIES  # One odd engine leaves room for the others.
WRITE_BYTES = 256 << 10


class EngineMetrics:
    """The route's handler, and the number of scrapes under way. The event loop owns it."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._scrapes = 0

    async def serve(self, request: web.Request) -> web.StreamResponse:
        if self._scrapes >= MAX_SCRAPES:
            message = f"The proxy is serving {MAX_SCRAPES} scrapes of {PATH}, which is the most."
            raise ProxyError(503, message, retry_after=1)
        self._scrapes += 1
        try:
            page = await _Scrape(self._services).run()
            return await _send(request, page)
        finally:
            self._scrapes -= 1


class _Target(NamedTuple):
    """An engine to scrape, and the value of its label `role`."""

    upstream: Upstream
    role: str


class _Scrape:
    """One request's calls to the engines, and the page that it merges. Its task owns it."""

    def __init__(self, services: Services) -> None:
        self._client = services.client
        self._targets = _targets(services.balancer.upstreams)
        self._scraped: set[_Target] = set()
        self._page = Page()
        self._parsing = asyncio.Lock()
        self._waiting_bytes = 0
        self._merged_bytes = 0

    async def run(self) -> Page:
        """Return the metrics of the engines that gave them in time, and say which those are."""
        try:
            async with asyncio.timeout(SCRAPE_SECONDS), asyncio.TaskGroup() as tasks:
                for target in self._targets:
                    tasks.create_task(self._add(target))
                    # Asking engines faster than their pages are parsed would only pile those up.
                    async with self._parsing:
                        await asyncio.sleep(0)
        except TimeoutError:
            missing = len(self._targets) - len(self._scraped)
            log.warning("%s ran out of time, and lacks %d engines", PATH, missing)
        self._page.families[SCRAPED] = self._scraped_family()
        return self._page

    async def _add(self, target: _Target) -> None:
        content = bytearray()
        try:
            await self._fetch(target.upstream.url, content)
            async with self._parsing:
                labels = {"role": target.role, "url": target.upstream.url}
                self._merge(await exposition.parse(bytes(content), labels))
        except CALL_ERRORS as error:
            if target.upstream.healthy:  # Otherwise the log has said already what is wrong.
                target.upstream.warn_rarely(f"was not scraped: {describe_error(error)}")
        except ValueError as error:
            target.upstream.warn_rarely(f"was not scraped: {error}")
        else:
            self._scraped.add(target)
        finally:
            self._waiting_bytes -= len(content)

    async def _fetch(self, url: str, content: bytearray) -> None:
        """Read an engine's page into `content`, or raise ValueError if it is refused or large."""
        async with asyncio.timeout(FETCH_SECONDS):
            reply = await self._client.open(f"{url}/metrics", PROBE_HEADERS)
            async with reply:
                if reply.status != 200:
                    raise ValueError(f"its /metrics answers {reply.status}")
                async for part in reply.content.iter_any():
                    content += part
                    self._waiting_bytes += len(part)
                    if len(content) > MAX_PAGE_BYTES:
                        raise ValueError(f"its metrics are over {MAX_PAGE_BYTES} bytes")
                    _check_total(self._waiting_bytes)

    def _merge(self, page: Page) -> None:
        if len(self._page.families.keys() | page.families.keys()) > MAX_TOTAL_FAMILIES:
            raise ValueError(f"the engines have over {MAX_TOTAL_FAMILIES} different metrics")
        merged_bytes = self._merged_bytes + page.size
        _check_total(merged_bytes)
        self._merged_bytes = merged_bytes
        self._page.merge(page)

    def _scraped_family(self) -> Family:
        family = Family("gauge", "1 if this page has the engine's metrics")
        for target in self._targets:
            labels = f'role="{target.role}",url="{target.upstream.url}"'
            family.samples += f"{SCRAPED}{{{labels}}} {int(target in self._scraped)}\n".encode()
        return family


def _targets(upstreams: Iterable[Upstream]) -> list[_Target]:
    """List each engine once, so that a sum does not count one that has both roles twice."""
    by_url: dict[str, _Target] = {}
    for upstream in upstreams:
        role = BOTH_ROLES if upstream.url in by_url else upstream.role
        by_url[upstream.url] = _Target(upstream, role)
    return list(by_url.values())


def _check_total(size: int) -> None:
    if size > MAX_TOTAL_BYTES:
        raise ValueError(f"the engines' metrics together are over {MAX_TOTAL_BYTES} bytes")


async def _send(request: web.Request, page: Page) -> web.StreamResponse:
    """Write the page in slices, and drop a client that does not read it in time."""
    parts = page.parts()
    response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})
    response.content_length = sum(map(len, parts))
    try:
        async with asyncio.timeout(SEND_SECONDS):
            await response.prepare(request)
            for part in parts:
                for start in range(0, len(part), WRITE_BYTES):
                    await response.write(part[start : start + WRITE_BYTES])
                    await asyncio.sleep(0)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response

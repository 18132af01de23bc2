"""The routes that tell of the fleet, and those by which engines join and leave it."""

from aiohttp import web

from kvconn.net import registration
from kvconn.net.registration import DECODE, PREFILL
from kvconn.proxy import engine_metrics, listing
from kvconn.proxy.admission import read_body
from kvconn.proxy.balancer import Membership
from kvconn.proxy.calls import Services
from kvconn.proxy.dns import DnsName
from kvconn.proxy.errors import ProxyError
from kvconn.proxy.listing import ListedEngine, ListedName, Listing
from kvconn.proxy.upstream import EngineState

# The reasons for those states that an upstream's `fault` does not explain.
_REASONS = {
    EngineState.DRAINING: "it is stopping, and finishes its requests",
    EngineState.STALLED: "its model does not finish a step",
    EngineState.SILENT: "its model does not finish a step",
}


class Fleet:
    """The handlers of those routes. The event loop owns it."""

    def __init__(self, services: Services) -> None:
        self._balancer = services.balancer
        self._stopping = services.stopping
        self._engine_metrics = engine_metrics.EngineMetrics(services)
        self._authenticator: registration.Authenticator | None = None
        if services.settings.secret:
            self._authenticator = registration.Authenticator(services.settings.secret)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/ping", self._health),  # This is SageMaker's name for it, which vLLM has too.
            web.post("/ping", self._health),
            web.get(listing.PATH, self._list),
            web.get(engine_metrics.PATH, self._engine_metrics.serve, allow_head=False),
            web.get(registration.PATH, self._challenge),
            web.post(registration.PATH, self._join_or_leave),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        counts = {"prefillers": self._count(PREFILL), "decoders": self._count(DECODE)}
        ready = counts["decoders"]["healthy"] and not self._stopping.is_set()
        status = 200 if ready else 503
        return web.json_response(counts, status=status)

    def _count(self, role: str) -> dict[str, int]:
        return {
            "healthy": self._balancer.count_healthy(role),
            "known": self._balancer.count_joined(role),
        }

    async def _list(self, request: web.Request) -> web.Response:
        fleet = Listing(
            stopping=self._stopping.is_set(),
            engines=[_describe_engine(each) for each in self._balancer.memberships()],
            dns=[_describe_name(name) for name in self._balancer.dns_names],
        )
        return web.json_response(fleet, headers={"Cache-Control": "no-store"})

    async def _challenge(self, request: web.Request) -> web.Response:
        challenge = self._require_authenticator().challenge()
        return web.Response(text=challenge, headers={"Cache-Control": "no-store"})

    async def _join_or_leave(self, request: web.Request) -> web.Response:
        authenticator = self._require_authenticator()
        signed = await read_body(request, registration.MAX_BYTES)
        try:
            notice = authenticator.admit(signed)
        except PermissionError as error:
            raise ProxyError(403, str(error)) from None
        except ValueError as error:
            raise ProxyError(400, str(error)) from None
        self._balancer.apply(notice)
        return web.Response()

    def _require_authenticator(self) -> registration.Authenticator:
        if self._authenticator is None:
            raise ProxyError(403, "it was started without a secret")
        return self._authenticator


def _describe_engine(membership: Membership) -> ListedEngine:
    upstream = membership.upstream
    reason = _REASONS.get(upstream.state)
    if upstream.fault and upstream.state is not EngineState.DRAINING:
        reason = upstream.fault
    return ListedEngine(
        role=upstream.role,
        url=upstream.url,
        state=upstream.state,
        reason=reason,
        calls=len(upstream.calls),
        joined_by=membership.joined_by,
    )


def _describe_name(name: DnsName) -> ListedName:
    return ListedName(
        role=name.role, url=name.url, addresses=len(name.engine_urls), problem=name.problem
    )

"""The `kv_transfer_params` by which a router joins a prefiller's request and a decoder's.

With the two legs in turn, the router carries a ticket from the prefiller's reply to the decoder.
With the legs at once, it gives both the same name for the call, and gives the decoder the address
that it has from an earlier reply. docs/routers.md describes both exchanges.

They pass through clients, so any value may be missing or of any type. What they say about the
prefiller is signed, or hashed into its ticket. A wrong value can therefore only cause a miss.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kvconn.engines.vllm import compat

TICKET_KEY = "kvconn_ticket"
RESETS_KEY = "kvconn_resets"
WEIGHTS_KEY = "kvconn_weights"
PREFILLER_KEY = "kvconn_prefiller"
CALL_KEY = "kvconn_call"
RELEASED_KEY = "kvconn_released"  # The prefiller holds nothing, as no decoder wants its KV.
DESCRIBE_KEY = "kvconn_describe"  # A router asks whether a decoder can take the legs at once.
AT_ONCE_KEY = "kvconn_at_once"  # The decoder's answer.
CACHED_KEY = "remote_prefill_cached_tokens"  # vLLM adds the prefiller's cache hits to a ticket.

# vllm-router sends the legs at once only as it would for NIXL's push mode. It then passes on no key
# of kvconn's, so the address travels as the engine's id, behind this prefix.
_PUSH_PREFIX = "kvconn:"


class TicketParams(NamedTuple):
    """kvconn's own part of the parameters, with the legs in turn."""

    ticket: str  # Its type is checked when it is decoded.
    resets: int  # How often the prefiller's caches have been reset.
    weights: str  # The name of the prefiller's weights, if they have been updated.

    @classmethod
    def read(cls, params: Mapping[str, Any]) -> "TicketParams | None":
        if TICKET_KEY not in params:
            return None
        resets = params.get(RESETS_KEY)
        weights = params.get(WEIGHTS_KEY)
        return cls(
            params[TICKET_KEY],
            resets if type(resets) is int else 0,
            weights if isinstance(weights, str) else "",
        )

    def for_reply(self, engine_id: str) -> dict[str, Any]:
        params = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": engine_id,
            TICKET_KEY: self.ticket,
            RESETS_KEY: self.resets,
        }
        if self.weights:
            params[WEIGHTS_KEY] = self.weights
        return params


class AtOnceParams(NamedTuple):
    """What a decoder gets in place of a ticket, with the legs at once."""

    prefiller: object  # Its type is checked when it is decoded.
    call: str

    @classmethod
    def read(cls, request: compat.Request) -> "AtOnceParams | None":
        params = transfer_params(request)
        if TICKET_KEY in params:
            return None
        call = call_name(request, push=False)
        if call and PREFILLER_KEY in params:
            return cls(params[PREFILLER_KEY], call)
        engine_id = params.get("remote_engine_id")
        if isinstance(engine_id, str) and engine_id.startswith(_PUSH_PREFIX):
            return cls(engine_id.removeprefix(_PUSH_PREFIX), call_name(request, push=True))
        return None


def call_name(request: compat.Request, push: bool) -> str:
    """Return the name that both legs of an at-once call have, or "" if the legs go in turn."""
    name = transfer_params(request).get(CALL_KEY)
    if name and isinstance(name, str):
        return name
    # vllm-router gives both legs the same X-Request-Id, which it makes anew for each call.
    return compat.call_id(request.request_id) if push else ""


def address_for_reply(address: str, push: bool) -> dict[str, Any]:
    """Return the parameters by which a router learns a prefiller's signed address."""
    params: dict[str, Any] = {PREFILLER_KEY: address}
    if push:
        params["transfer_mode"] = "push"
        params["remote_engine_id"] = _PUSH_PREFIX + address
        # The router wants these two, and only passes them on.
        params["remote_host"] = "kvconn"
        params["remote_port"] = 0
    return params


def transfer_params(request: compat.Request) -> Mapping[str, Any]:
    """Return the request's `kv_transfer_params`. A streamed prompt takes no part in a hand-off."""
    params = request.kv_transfer_params
    if isinstance(params, dict) and not request.resumable:
        return params
    return {}

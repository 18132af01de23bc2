"""The `kv_transfer_params` that a router carries from a prefiller's reply to a decoder's request.

They pass through clients, so any value may be missing or of any type. What they say about the
prefiller is also hashed into its ticket. A wrong value can therefore only cause a miss.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kvconn.engines.vllm import compat

TICKET_KEY = "kvconn_ticket"
RESETS_KEY = "kvconn_resets"
WEIGHTS_KEY = "kvconn_weights"


class TicketParams(NamedTuple):
    """kvconn's own part of the parameters."""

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


def transfer_params(request: compat.Request) -> Mapping[str, Any]:
    """Return the request's `kv_transfer_params`. A streamed prompt takes no part in a hand-off."""
    params = request.kv_transfer_params
    if isinstance(params, dict) and not request.resumable:
        return params
    return {}

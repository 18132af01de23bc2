"""Freeing a prefiller's blocks at once when no decoder will load them.

Without this, the blocks would stay held until their lease expired. vLLM has no route that frees
them, but it does tell the connector when it rejects a request that carries transfer parameters. So
the proxy sends the ticket in a request that vLLM is sure to reject. It sends that to the prefiller
itself, which is the one engine that is known to accept the client's credentials.

When the legs went at once, the proxy sends the call's name instead, so it needs no ticket.
"""

import contextlib
from collections.abc import Mapping

from msgspec import Raw

from kvconn.net.health import PURPOSE_HEADER, RELEASE
from kvconn.proxy.apis import COMPLETIONS
from kvconn.proxy.background import Background
from kvconn.proxy.bodies import RequestBody, read_prefill_reply, rejected_completion
from kvconn.proxy.client import CALL_ERRORS, UpstreamClient, UpstreamReply
from kvconn.proxy.record import ID_HEADER
from kvconn.proxy.upstream import Upstream

CALL_SECONDS = 30.0  # After this long, a lease of the default length has expired anyway.


class Releaser:
    """Runs each release as a background task. The event loop owns it.

    A release that fails is not repeated, since the lease's expiry frees the blocks too.
    """

    def __init__(self, client: UpstreamClient, background: Background) -> None:
        self._client = client
        self._background = background

    def release(self, prefiller: Upstream, headers: Mapping[str, str], params: Raw) -> None:
        """Release the ticket or the call in `params`. That does no harm if a decoder has it."""
        self._background.start(self._send_rejected(prefiller, headers, params))

    def release_lost_ticket(
        self, prefiller: Upstream, headers: Mapping[str, str], body: RequestBody
    ) -> None:
        """Release a prefill that went in turn, and whose reply the proxy did not wait for.

        The prefill may just have finished, and then its ticket is lost with the reply. But the
        prefills under one request id form a group, and rejecting any ticket of a group frees all
        of it. So a tiny prefill with the same headers gets a ticket that can be released instead.
        """
        tiny_prefill = body.smallest_prefill(headers[ID_HEADER])
        self._background.start(self._release_group(prefiller, headers, body.path, tiny_prefill))

    async def _release_group(
        self, prefiller: Upstream, headers: Mapping[str, str], path: str, tiny_prefill: bytes
    ) -> None:
        url = prefiller.url + path
        try:
            reply = await self._post(url, headers, tiny_prefill)
        except CALL_ERRORS:
            return
        params = read_prefill_reply(reply.content).params
        if params is not None:
            await self._send_rejected(prefiller, headers, params)

    async def _send_rejected(
        self, prefiller: Upstream, headers: Mapping[str, str], params: Raw
    ) -> None:
        url = prefiller.url + COMPLETIONS
        with contextlib.suppress(*CALL_ERRORS):
            await self._post(url, headers, rejected_completion(params))

    async def _post(self, url: str, headers: Mapping[str, str], body: bytes) -> UpstreamReply:
        # The header gets the request past a prefiller that is draining.
        return await self._client.fetch(
            url, CALL_SECONDS, {**headers, PURPOSE_HEADER: RELEASE}, body
        )

"""Finding the one decoder that can serve a request: it has a stored response, or an adapter.

vLLM keeps a response in the memory of the engine that made it. The proxy remembers which decoder
that was, but only as a short cut. The response may have come through another proxy, or before this
one started, so for any id that it does not know the proxy asks every decoder.
"""

import asyncio
import errno
import urllib.parse
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import msgspec

from kvconn.bounded import BoundedDict
from kvconn.net.registration import DECODE
from kvconn.proxy.apis import RESPONSES
from kvconn.proxy.balancer import Balancer
from kvconn.proxy.client import CALL_ERRORS, UpstreamClient, UpstreamReply
from kvconn.proxy.errors import RETRY_SECONDS, ProxyError, is_rejection
from kvconn.proxy.upstream import Upstream

MODELS = "/v1/models"
CALL_SECONDS = 30.0
REMEMBERED_RESPONSES = 1 << 16  # They take about 10 MB.
MAX_ID_CHARACTERS = 1024  # A longer id might not fit in a URL, so no decoder is asked for it.


class _Search(NamedTuple):
    """What came of asking the decoders."""

    found: Upstream | None
    all_answered: bool


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Finder:
    """Knows the decoders of the most recent responses. The event loop owns it."""

    def __init__(self, client: UpstreamClient, balancer: Balancer) -> None:
        self._client = client
        self._balancer = balancer
        # A client may choose an id of any length, so only its hash is kept.
        self._urls = BoundedDict[int, str](REMEMBERED_RESPONSES)

    def note_response(self, response_id: str, decoder: Upstream) -> None:
        self._urls[hash(response_id)] = decoder.url

    async def find_response(self, response_id: str, headers: Mapping[str, str]) -> Upstream | None:
        """Return the only decoder that can have stored this response, or None if none has.

        Raises ProxyError if the response may be on a decoder that cannot say so now.
        """
        decoders = self._decoders()
        if len(decoders) == 1:
            return decoders[0]
        url = self._urls.get(hash(response_id))
        for decoder in decoders:
            if decoder.url == url and decoder.healthy:
                return decoder
        if len(response_id) > MAX_ID_CHARACTERS or not is_path_segment(response_id):
            return None

        path = f"{RESPONSES}/{urllib.parse.quote(response_id, safe='', errors='replace')}"
        search = await self._search(decoders, path, headers, lambda content: True)
        if search.found:
            self.note_response(response_id, search.found)
        elif not search.all_answered:
            message = "A decoder that may have this response does not answer."
            raise ProxyError(503, message, retry_after=RETRY_SECONDS)
        return search.found

    async def find_model(
        self, model: str, headers: Mapping[str, str], excluded: Collection[Upstream]
    ) -> Upstream | None:
        """Return a healthy decoder that lists this model or adapter, and is not in `excluded`."""
        decoders = [one for one in self._decoders() if one.healthy and one not in excluded]
        search = await self._search(
            decoders, MODELS, headers, lambda content: model in _model_names(content)
        )
        return search.found

    def _decoders(self) -> list[Upstream]:
        return [upstream for upstream in self._balancer.upstreams if upstream.role == DECODE]

    async def _search(
        self,
        decoders: list[Upstream],
        path: str,
        headers: Mapping[str, str],
        accepts: Callable[[bytes], bool],
    ) -> _Search:
        """GET `path` from all `decoders` at once, until one has content that `accepts` takes."""

        async def ask(decoder: Upstream) -> _Search:
            if decoder.silent:
                return _Search(None, all_answered=False)
            try:
                reply = await self._get(decoder, path, headers)
            except CALL_ERRORS as error:
                # An engine that no longer listens has lost what it had in its memory.
                is_gone = getattr(error, "errno", None) == errno.ECONNREFUSED
                return _Search(None, all_answered=is_gone)
            if reply.status == 200:
                return _Search(decoder if accepts(reply.content) else None, all_answered=True)
            return _Search(None, all_answered=is_rejection(reply.status))

        tasks = [asyncio.create_task(ask(decoder)) for decoder in decoders]
        all_answered = True
        try:
            for task in asyncio.as_completed(tasks):
                search = await task
                if search.found:
                    return search
                all_answered &= search.all_answered
        finally:
            for unfinished in tasks:
                unfinished.cancel()
        return _Search(None, all_answered)

    async def _get(self, decoder: Upstream, path: str, headers: Mapping[str, str]) -> UpstreamReply:
        async with decoder.call():
            return await self._client.fetch(decoder.url + path, CALL_SECONDS, headers)


def is_path_segment(response_id: str) -> bool:
    """Return whether a path with this id reaches vLLM's route. vLLM takes "%2F" for "/" too."""
    return "/" not in response_id and response_id not in ("", ".", "..")


def _model_names(content: bytes) -> list[str]:
    try:
        return [model.id for model in msgspec.json.decode(content, type=_Models).data]
    except (ValueError, RecursionError):
        return []

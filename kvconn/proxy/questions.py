"""What the proxy asks a decoder about itself: whether it takes legs at once, and its cache's size.

Both are asked in the background after the decoder has served a request. The proxy has no API key
of its own, and that request's credentials are known to be good.
"""

import re
import time
from collections.abc import Mapping

from kvconn.proxy.apis import COMPLETIONS
from kvconn.proxy.background import Background
from kvconn.proxy.bodies import DESCRIBE_REQUEST, takes_legs_at_once
from kvconn.proxy.client import CALL_ERRORS, PROBE_HEADERS, UpstreamClient, new_request_id
from kvconn.proxy.record import ID_HEADER
from kvconn.proxy.upstream import Knowledge, Upstream

CALL_SECONDS = 30.0
RETRY_SECONDS = 5.0

_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{.*", re.MULTILINE)
_CACHE_TOKENS = re.compile(rb'\bkv_cache_size_tokens="(\d{1,15})"')
_NO_PREFIX_CACHE = b'enable_prefix_caching="False"'


class Questioner:
    """Asks each question once, and again only if it gets no answer. The event loop owns it."""

    def __init__(self, client: UpstreamClient, background: Background) -> None:
        self._client = client
        self._background = background

    def ask_about_legs(self, decoder: Upstream, headers: Mapping[str, str]) -> None:
        known = decoder.known
        if known.takes_legs_at_once is None and time.monotonic() >= known.ask_about_legs_at:
            known.ask_about_legs_at = time.monotonic() + CALL_SECONDS
            self._background.start(self._describe(decoder, known, headers))

    def ask_about_cache(self, decoder: Upstream) -> None:
        known = decoder.known
        if not known.asked_about_cache:
            known.asked_about_cache = True
            self._background.start(self._read_cache_size(decoder, known))

    async def _describe(
        self, decoder: Upstream, known: Knowledge, client_headers: Mapping[str, str]
    ) -> None:
        """Send a completion of one token, whose reply says what the decoder's connector can do."""
        headers = {**client_headers, ID_HEADER: new_request_id()}
        url = decoder.url + COMPLETIONS
        try:
            reply = await self._client.fetch(url, CALL_SECONDS, headers, DESCRIBE_REQUEST)
        except CALL_ERRORS:
            return
        finally:
            known.ask_about_legs_at = time.monotonic() + RETRY_SECONDS
        if reply.status == 200:
            known.takes_legs_at_once = takes_legs_at_once(reply.content)

    async def _read_cache_size(self, decoder: Upstream, known: Knowledge) -> None:
        """Read the size from vLLM's metrics, so that the proxy forgets prompts as the decoder does.

        Otherwise a long conversation that has been evicted would be prefilled on the decoder.
        """
        try:
            reply = await self._client.fetch(f"{decoder.url}/metrics", CALL_SECONDS, PROBE_HEADERS)
        except CALL_ERRORS:
            known.asked_about_cache = False
            return
        config = _CACHE_CONFIG.search(reply.content)
        if config is None:
            return
        size = _CACHE_TOKENS.search(config[0])
        if _NO_PREFIX_CACHE in config[0]:
            known.prefixes.max_tokens = 0
        elif size:
            known.prefixes.max_tokens = int(size[1])

"""Guessing how much of a prompt an engine has in its prefix cache.

The proxy has no tokenizer and cannot see an engine's cache. So it compares prompts as the bytes of
their JSON, estimates their tokens, and remembers what each engine was given. A wrong guess costs
time, and never changes an answer.

A prompt is cut into short pieces, and each prefix that ends at a cut has a hash. A chat is also cut
after each message. Its next turn therefore has a prefix that is exactly the previous turn's prompt,
and the reply that follows is known by its size.
"""

import bisect
import functools
import itertools
import math
import re
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from kvconn.proxy.bodies import RequestBody

BYTES_PER_TOKEN = 4  # That is usual for English and for code.
MIN_PIECE_BYTES = 64
MAX_PIECE_BYTES = 512
MAX_PIECES = 4096  # What lies beyond them, which is past 2 MiB at most, is never recognised.
MAX_RECENT_PREFIXES = 1 << 15  # For each engine.

# This cannot occur inside a JSON string, where a quote is escaped.
_BETWEEN_MESSAGES = re.compile(rb'\}\s*,\s*\{\s*"')
_TOKEN_IDS_START = re.compile(rb"[\[\s]+\d")


class Prefix(NamedTuple):
    """The start of a prompt, up to one of its cuts."""

    hash: int  # Prompts for different models or cache salts have no hash in common.
    stop: int  # Its length in bytes.


class Prompt:
    """One request's prompt. Nothing is computed until a choice of engine depends on it."""

    def __init__(self, body: RequestBody) -> None:
        self._body = body

    @functools.cached_property
    def tokens(self) -> float:
        """The estimated number of its tokens."""
        if _TOKEN_IDS_START.match(self._data):
            return self._data.count(b",") + 1
        return estimate_tokens(self._data)

    @functools.cached_property
    def prefixes(self) -> list[Prefix]:
        """Its prefixes, shortest first."""
        prefixes = []
        prefix_hash = hash(self._body.cache_scope())
        start = 0
        for stop in itertools.islice(self._cuts(), MAX_PIECES):
            prefix_hash = hash((prefix_hash, self._data[start:stop]))
            prefixes.append(Prefix(prefix_hash, stop))
            start = stop
        return prefixes

    def tokens_in(self, size: int) -> float:
        """Estimate the tokens in `size` of its bytes."""
        return self.tokens * size / len(self._data)

    def has_media_after(self, position: int) -> bool:
        media_key = self._body.api.media_key
        return self._body.has_embeddings() or self._data.find(media_key, position) >= 0

    @functools.cached_property
    def _data(self) -> bytes:
        # A next turn continues where this one closes its list of messages.
        return self._body.prompt().removesuffix(b"]").rstrip()

    def _cuts(self) -> Iterator[int]:
        """Yield the ends of the pieces. None depends on what the prompt's next turn appends."""
        start = 0
        if not self._body.api.has_messages:
            yield from _cuts_between(start, len(self._data))
            return
        ends = (match.start() + 1 for match in _BETWEEN_MESSAGES.finditer(self._data))
        for end in itertools.chain(ends, [len(self._data)]):
            yield from _cuts_between(start, end)
            if end > start:
                yield end
            start = end


class Match(NamedTuple):
    """What an engine probably has of one prompt."""

    held_tokens: float
    new_tokens: float  # Infinite if the new part has media, whose size the proxy cannot tell.


class _Piece(NamedTuple):
    """The last piece of a prefix that an engine was given."""

    tokens: float
    reply_tokens: float  # Of the engine's own reply, if a prompt ended here.


class RecentPrefixes:
    """The prefixes that one engine was given most recently. The event loop owns it."""

    def __init__(self) -> None:
        self.max_tokens = math.inf  # What the engine's cache holds, once that is known.
        self._pieces: OrderedDict[int, _Piece] = OrderedDict()  # The least recently used first.
        self._tokens = 0.0

    def match(self, prompt: Prompt) -> Match:
        # A prefix is always forgotten before the shorter ones, so those that are known come first.
        known = bisect.bisect_left(
            prompt.prefixes, True, key=lambda prefix: prefix.hash not in self._pieces
        )
        stop = 0
        held_tokens = 0.0
        if known:
            longest = prompt.prefixes[known - 1]
            stop = longest.stop
            reply_tokens = self._pieces[longest.hash].reply_tokens
            held_tokens = min(prompt.tokens_in(stop) + reply_tokens, prompt.tokens)
        if prompt.has_media_after(stop):
            return Match(held_tokens, math.inf)
        return Match(held_tokens, prompt.tokens - held_tokens)

    def add(self, prompt: Prompt, reply_tokens: float = 0) -> None:
        """Note that the engine has the prompt, followed by this much of its own reply."""
        prefixes = prompt.prefixes
        for index in reversed(range(len(prefixes))):
            prefix = prefixes[index]
            start = prefixes[index - 1].stop if index else 0
            self._put(prefix.hash, _Piece(prompt.tokens_in(prefix.stop - start), reply_tokens))
            reply_tokens = 0  # The reply follows only the longest prefix.
        while self._pieces and self._is_overfull():
            _, oldest = self._pieces.popitem(last=False)
            self._tokens -= oldest.tokens + oldest.reply_tokens

    def _put(self, prefix_hash: int, piece: _Piece) -> None:
        replaced = self._pieces.pop(prefix_hash, None)
        if replaced:
            self._tokens -= replaced.tokens + replaced.reply_tokens
        self._pieces[prefix_hash] = piece
        self._tokens += piece.tokens + piece.reply_tokens

    def _is_overfull(self) -> bool:
        return len(self._pieces) > MAX_RECENT_PREFIXES or self._tokens > self.max_tokens


def estimate_tokens(text: bytes) -> float:
    """Estimate the tokens in the JSON of some text."""
    # Some clients escape a character in six bytes that others send in about three.
    size = len(text) - 3 * text.count(b"\\u")
    return max(size, 0) / BYTES_PER_TOKEN


def _cuts_between(start: int, end: int) -> Iterator[int]:
    """Yield the cuts after `start` and before `end`. They lie closer near the prompt's start."""
    while start // 8 < MAX_PIECE_BYTES:
        start += max(start // 8, MIN_PIECE_BYTES)
        if start >= end:
            return
        yield start
    yield from range(start + MAX_PIECE_BYTES, end, MAX_PIECE_BYTES)

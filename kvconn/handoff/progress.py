"""A prefiller's rank tells decoders how far its prefills have come.

The rules are in protocol/streams.py. This module gives them fences, threads and connections:

1. The model's thread records a fence after each layer group, and one after the step.
2. The thread `kvconn-written` sleeps until each fence has passed, and then marks the streams.
3. A `kvconn-tell` thread sends the news to each decoder that follows one of them.

So the model's thread waits for neither the device nor a decoder, and no thread polls. A fence still
costs it a little, so a layer group gets none while no decoder is connected or while little KV is
behind it. The next fence then covers that group too.

The threads that serve a decoder's reads compete with the model's thread for the GIL, and can double
the time that it takes to queue a step. That slows the prefill unless the GPU has a backlog. So the
fences are held back until the GPU has fallen behind. If it never does, only the step is reported.
"""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from kvconn.cache.groups import layer_groups
from kvconn.cache.spec import LayerSpec
from kvconn.copy.base import Fence
from kvconn.errors import TransferError
from kvconn.executor import Executor
from kvconn.handoff.protocol.streams import Follow, Progress, Streams, StreamStep
from kvconn.net.connection import Connection
from kvconn.net.serving import IDLE, ServedConnection, Serving
from kvconn.rank import Rank

log = logging.getLogger(__name__)

MIN_FENCE_BYTES = 8 << 20  # A GPU makes this much KV in a millisecond or two.
# A GPU has a backlog if it has run less than this share of the layers that are queued.
BACKLOG_SHARE = 1 / 3
BACKLOG_SHARE_AT_END = 2 / 3  # This applies once the whole step is queued.
SENDING_THREADS = 8  # A frozen decoder can keep one of them until the timeout.
MAX_FOLLOWED = 4096  # On one connection. Beyond this, the oldest stream is no longer reported.


class _Mark(NamedTuple):
    """A fence, and what is written once it has passed."""

    fence: Fence
    groups: Sequence[int] | None  # The layer groups since the last mark, or None for the step.
    layers: int  # How many layers the step had queued by then.


@dataclass
class _BoundStep:
    """A step that writes streams. Only the model's thread changes it."""

    streams: Sequence[StreamStep]
    began: float
    tokens: int  # How many of their tokens the step computes.
    unwritten: list[set[str]]  # The layers that it has yet to queue, for each layer group.
    holds_back: bool  # Whether serving a decoder now would slow the step.
    layers: int = 0  # How many it has queued.
    unfenced: list[int] = field(default_factory=list)  # Queued layer groups that have no mark.
    held_marks: list[_Mark] = field(default_factory=list)


class _Follower:
    """One decoder rank's connection. The server's lock guards all but the sending."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.leases: dict[bytes, None] = {}  # Those that it follows, the oldest first.
        self.unsent: set[bytes] = set()  # Those with news.
        self.has_sender = False
        self.sending = threading.Lock()  # The socket is not closed while this is held.


class ProgressServer:
    """One rank's streams, and the decoders that follow them.

    A listener's threads call `serve`. The model's thread calls the other methods.
    """

    def __init__(self, rank: Rank) -> None:
        self._copier = rank.copier
        self.layer_groups = layer_groups(rank.cache)
        self._group_of = {
            name: index for index, names in enumerate(self.layer_groups) for name in names
        }
        layer_bytes = {layer.name: _token_bytes(layer) for layer in rank.cache.layers}
        self._group_bytes = [sum(layer_bytes[name] for name in each) for each in self.layer_groups]
        self._min_fence_bytes = MIN_FENCE_BYTES
        self._needs_backlog = rank.cache.device == "cuda"  # A CPU computes without the GIL.
        self._step: _BoundStep | None = None
        self._waiter = Executor("kvconn-written")
        self._last_step_ended = 0.0  # Only the waiter's thread uses this.
        self._senders = Executor("kvconn-tell", SENDING_THREADS)

        self._lock = threading.Lock()  # It guards the following.
        self._streams = Streams(rank.cache.table_groups, len(self.layer_groups))
        self._followers: dict[bytes, set[_Follower]] = {}  # By lease.
        self._connections = 0

    def bind(self, streams: Sequence[StreamStep], ended: Sequence[bytes]) -> None:
        """Begin a step that writes `streams`."""
        if ended:
            with self._lock:
                for lease in ended:
                    self._streams.end(lease)
                self._announce(ended)
        if streams:
            tokens = sum(stream.new_tokens or stream.tokens for stream in streams)
            unwritten = [set(names) for names in self.layer_groups]
            self._step = _BoundStep(
                streams, time.monotonic(), tokens, unwritten, holds_back=self._needs_backlog
            )

    def layer_written(self, name: str) -> None:
        """Note that a layer is queued. The last layer of a group may get a fence."""
        step = self._step
        if step is None or name not in self._group_of:
            return
        index = self._group_of[name]
        unwritten = step.unwritten[index]
        if name not in unwritten:
            return
        unwritten.remove(name)
        step.layers += 1
        if unwritten:
            return
        step.unfenced.append(index)
        nbytes = step.tokens * sum(self._group_bytes[each] for each in step.unfenced)
        if self._connections and nbytes >= self._min_fence_bytes:
            self._record_fence(step, step.unfenced)
            step.unfenced = []

    def step_written(self) -> None:
        if self._step is not None:
            self._record_fence(self._step, groups=None)
        self.clear()

    def clear(self) -> None:
        """End the step. If it was cut short, the rest of its layers do not count as written."""
        self._step = None

    def serve(self, connection: ServedConnection) -> Serving:
        """Take one decoder's Follow messages until it hangs up."""
        follower = _Follower(connection)
        with self._lock:
            self._connections += 1
        try:
            while True:
                yield IDLE  # A decoder that is hung up on follows its streams again.
                self._follow(follower, connection.receive(Follow).lease)
        finally:
            with self._lock:
                self._connections -= 1
                for lease in list(follower.leases):
                    self._unfollow(follower, lease)
            connection.hang_up()
            with follower.sending:
                pass  # The listener closes the socket next, so a send must have ended.

    def close(self) -> None:
        """Wait for the fences and the threads. Every connection is closed by now."""
        for executor in self._waiter, self._senders:
            executor.close()
            executor.join()

    def _record_fence(self, step: _BoundStep, groups: Sequence[int] | None) -> None:
        """Mark some layer groups, or else the whole step, once the work on the stream is done."""
        try:
            fence = self._copier.fence()
        except RuntimeError as error:  # A graph is being captured, so nothing is being written.
            log.debug("kvconn: recorded no fence for a stream: %s", error)
            return
        share = BACKLOG_SHARE_AT_END if groups is None else BACKLOG_SHARE
        if step.holds_back and self._has_backlog(step, share):
            step.holds_back = False
        mark = _Mark(fence, groups, step.layers)
        if step.holds_back and groups is not None:
            step.held_marks.append(mark)
            return
        marks = [mark] if step.holds_back else [*step.held_marks, mark]
        # If no thread can start, decoders learn of this KV only from a later mark or the ticket.
        self._waiter.submit(self._apply_marks, step, marks)
        step.held_marks = []

    def _has_backlog(self, step: _BoundStep, share: float) -> bool:
        early = [mark for mark in step.held_marks if mark.layers <= share * step.layers]
        if not early:
            return False
        with self._copier.device_context():
            return not early[-1].fence.passed()

    def _apply_marks(self, step: _BoundStep, marks: Sequence[_Mark]) -> None:
        """Apply each mark once its fence has passed. Those that have passed are one piece of news.

        A decoder would otherwise begin with a small read, and every read has a fixed cost.
        """
        try:
            with self._copier.device_context():
                for mark, following in zip_longest(marks, marks[1:]):
                    mark.fence.synchronize()
                    more_has_passed = following is not None and following.fence.passed()
                    with self._lock:
                        self._apply(step, mark)
                        if not more_has_passed:
                            self._announce(stream.lease for stream in step.streams)
        except Exception:
            log.exception("kvconn: could not tell decoders of a prefill's progress")

    def _apply(self, step: _BoundStep, mark: _Mark) -> None:
        if mark.groups is not None:
            for stream in step.streams:
                self._streams.mark_layers(stream, mark.groups)
            return
        now = time.monotonic()
        # An engine may bind a step while the device still runs the one before it.
        seconds = now - max(step.began, self._last_step_ended)
        self._last_step_ended = now
        for stream in step.streams:
            self._streams.mark_step(stream, seconds)

    def _follow(self, follower: _Follower, lease: bytes) -> None:
        with self._lock:
            follower.leases[lease] = None
            self._followers.setdefault(lease, set()).add(follower)
            if len(follower.leases) > MAX_FOLLOWED:
                self._unfollow(follower, next(iter(follower.leases)))
            if self._streams.progress(lease):
                self._queue_news(follower, lease)

    def _unfollow(self, follower: _Follower, lease: bytes) -> None:
        del follower.leases[lease]
        follower.unsent.discard(lease)
        self._followers[lease].remove(follower)
        if not self._followers[lease]:
            del self._followers[lease]

    def _announce(self, leases: Iterable[bytes]) -> None:
        for lease in leases:
            for follower in self._followers.get(lease, ()):
                self._queue_news(follower, lease)

    def _queue_news(self, follower: _Follower, lease: bytes) -> None:
        follower.unsent.add(lease)
        if not follower.has_sender:
            call = self._senders.submit(self._send_news, follower)
            follower.has_sender = not call.done()  # It is done only if no thread could start.

    def _send_news(self, follower: _Follower) -> None:
        """Send until nothing is new. A slow decoder gets only the latest news of each stream."""
        with follower.sending:
            try:
                while progress := self._take_news(follower):
                    follower.connection.send(progress)
            except (TransferError, OSError, MemoryError):
                follower.connection.hang_up()

    def _take_news(self, follower: _Follower) -> Progress | None:
        with self._lock:
            while follower.unsent:
                lease = follower.unsent.pop()
                progress = self._streams.progress(lease)
                if progress is None:
                    continue
                if progress.ended:
                    self._unfollow(follower, lease)
                return progress
            follower.has_sender = False
            return None


def _token_bytes(layer: LayerSpec) -> float:
    rows_per_token = layer.page_tokens / layer.page_span if layer.page_span else 1
    return rows_per_token * layer.heads * layer.head_bytes

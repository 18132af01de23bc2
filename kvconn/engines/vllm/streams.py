"""The prefiller's side of streaming: telling its ranks which KV each step writes for a decoder.

A request whose decoder started at the same time is announced when it arrives. Its stream begins
with its first chunk, and follows the chunks for as long as each continues the last. If vLLM takes
the blocks away or goes back in the prompt, the stream is interrupted, and a new one begins with the
next chunk. No decoder can then confirm what it read of the old one.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvconn.cache.plan import listed
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.prompt import PrefillChunk, State
from kvconn.handoff.producer import Producer
from kvconn.handoff.protocol.streams import NO_BLOCKS, StreamStep
from kvconn.handoff.protocol.tickets import PrefillerAddress, Table


class StreamPlan(NamedTuple):
    """The two fields of a `Step` that are about streams."""

    streams: list[StreamStep]
    ended_streams: list[bytes]


@dataclass
class _Stream:
    """One announced request."""

    request: compat.Request
    held_tokens: int
    lease: bytes | None = None  # Set from its first chunk until it is interrupted.
    stop: int = 0  # Where its latest chunk stopped.
    preemptions: int = 0  # The request's count of them when the stream began.


class Streams:
    """Holds the announced requests that have not finished. The scheduler's thread owns it."""

    def __init__(self, producer: Producer, blocks: SchedulerBlocks, lookahead: int) -> None:
        self._producer = producer
        self._blocks = blocks
        self._lookahead = lookahead
        self._streams: dict[str, _Stream] = {}
        self._begun: dict[str, _Stream] = {}  # Those of them that have a lease.
        self._ended: list[bytes] = []

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._streams

    @property
    def has_news(self) -> bool:
        """Whether the ranks have yet to hear that a stream has ended."""
        return bool(self._ended)

    def announce(self, state: State, address: PrefillerAddress, call: str, held: int) -> None:
        """Let decoders claim the request's prompt, of which its lease will hold `held` tokens."""
        inputs = state.prompt.ticket_inputs(address.resets)
        self._producer.announce(
            state.request_id, address, call, inputs.tokens, context=inputs.context, held_tokens=held
        )
        self._streams[state.request_id] = _Stream(state.prompt.request, held)

    def end(self, state: State) -> None:
        """End a request's stream. If its lease has not been offered by now, end that too."""
        stream = self._streams.pop(state.request_id, None)
        if stream:
            self._producer.withdraw(state.request_id)
            self._tell_ranks_of_end(stream)

    def plan_step(
        self, output: compat.SchedulerOutput, chunks: Iterable[PrefillChunk]
    ) -> StreamPlan:
        """Return what the ranks must know of a step that computes these chunks."""
        for begun in list(self._begun.values()):
            if begun.request.num_preemptions != begun.preemptions:
                self._interrupt(begun)

        steps = []
        for chunk in chunks:
            stream = self._streams.get(chunk.state.request_id)
            step = self._follow(stream, chunk, output) if stream else None
            if step:
                steps.append(step)
        ended = self._ended
        self._ended = []
        return StreamPlan(steps, ended)

    def _follow(
        self, stream: _Stream, chunk: PrefillChunk, output: compat.SchedulerOutput
    ) -> StreamStep | None:
        request_id = stream.request.request_id
        if stream.lease and chunk.start != stream.stop:
            self._interrupt(stream)
        if stream.lease is None:
            stream.lease = self._producer.begin(request_id)
            if stream.lease is None:  # Its decoders have given it up.
                return None
            stream.preemptions = stream.request.num_preemptions
            self._begun[request_id] = stream
        stream.stop = chunk.stop

        # A drafter may write a chunk's last positions again, once it has seen the next tokens.
        tokens = min(max(chunk.stop - self._lookahead, 0), stream.held_tokens)
        block_ids = output.kv_connector_block_state.get_block_ids(request_id)
        tables = self._blocks.tables(block_ids, tokens)
        packed = []
        for group, table in zip(self._blocks.groups, tables, strict=True):
            packed.append(Table.pack(0, listed(table)) if group.full_attention else NO_BLOCKS)
        return StreamStep(stream.lease, tokens, tuple(packed), chunk.stop - chunk.start)

    def _interrupt(self, stream: _Stream) -> None:
        self._producer.interrupt(stream.request.request_id)
        self._tell_ranks_of_end(stream)

    def _tell_ranks_of_end(self, stream: _Stream) -> None:
        if stream.lease:
            self._ended.append(stream.lease)
            stream.lease = None
            del self._begun[stream.request.request_id]

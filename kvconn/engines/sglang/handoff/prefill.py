"""A prefiller's rank, and its side of one request.

    State            Event                                  Next state       The lease
    ---------------  -------------------------------------  ---------------  ---------------------
    (none)           `open`                                 Bootstrapping    is announced
    (none)           `open`, with a bad room                Failed
    Bootstrapping    a decoder claims                       WaitingForInput
    Bootstrapping    SGLang's bootstrap timeout             Failed           ends
    WaitingForInput  `send`, not the last                   unchanged        streams those pages
    WaitingForInput  the last `send`                        Transferring     is offered
    either           the decoder gives the request up       Failed           has ended
    Transferring     the decoder releases its claims        Success          has ended
    Transferring     the decoder no longer renews them      Failed           has expired
    unfinished       `abort`, `clear`, `failure_exception`  Failed           ends

SGLang frees a request's pages only once it is in Success or Failed. No decoder can confirm a copy
from them after that.
"""

import json
import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import NetworkAddress

from kvconn.cache.groups import BlockTables
from kvconn.connector import Step
from kvconn.engines.sglang.handoff import bootstrap
from kvconn.engines.sglang.handoff.manager import Manager, Prompt, check_room, raise_failure
from kvconn.engines.sglang.handoff.memory import state_tables
from kvconn.errors import Cause, TransferError
from kvconn.executor import Executor
from kvconn.handoff.producer import Producer
from kvconn.handoff.protocol.streams import NO_BLOCKS, StreamStep
from kvconn.handoff.protocol.tickets import Table
from kvconn.net.wire import write_signed

log = logging.getLogger(__name__)

REGISTER_SECONDS = 60  # SGLang's main process may start its bootstrap server after the ranks.
REGISTER_RETRY_SECONDS = 0.2

_FINAL_STATES = (KVPoll.Success, KVPoll.Failed)
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_GIVEN_UP = "kvconn: the decoder gave the request up, or its bootstrap_room was used before"
_NO_DECODER = "kvconn: no decoder asked for the request within SGLang's bootstrap timeout"
_EXPIRED = "kvconn: the lease expired, because the decoder no longer answers"


class PrefillManager(Manager):
    """A prefiller's rank, which also holds its leases."""

    serves = True
    deferred_bootstrap = None  # SGLang reads this.

    def start(self, scheduler: Any, pool: Any, draft_pool: Any) -> None:
        super().start(scheduler, pool, draft_pool)
        endpoint = self.connector.endpoint
        # A decoder cannot recompute, so only SGLang's waiting timeout may give a slow prefill up.
        self.producer = Producer(
            self.model, [endpoint], self.options, partial=True, has_own_timeout=True
        )
        self.address = self.producer.address(resets=0, weights="")
        self.on_offer: dict[str, Sender] = {}
        self._server = _own_bootstrap_server()
        self._room_announcer = Executor("kvconn-rooms")

        parallel = get_parallel()
        has_replicas = parallel.dp_size > 1
        follows_room = parallel.load_balance_method == "follow_bootstrap_room"
        if envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get():
            follows_room = False
        self._record = bootstrap.RankRecord(
            address=self.address,
            dp_rank=(self.kv_args.system_dp_rank or 0) if has_replicas else parallel.attn_dp_rank,
            dp_size=parallel.dp_size if has_replicas else parallel.attn_dp_size,
            tp_rank=self.shard.rank,
            tp_size=self.shard.size,
            follows_room=follows_room,
            first_heads=tuple(sorted({layer.first_head for layer in endpoint.cache.layers})),
        )
        self.register_to_bootstrap()

    def register_to_bootstrap(self) -> None:
        """Give the bootstrap server this rank's record, or raise TransferError."""
        record = write_signed(self.options.secret, self._record)
        deadline = time.monotonic() + REGISTER_SECONDS
        while True:
            try:
                bootstrap.call(self._server, "PUT", bootstrap.PATH, self.options.timeout, record)
                return
            except TransferError as error:
                if error.cause is not Cause.CONNECTION or time.monotonic() > deadline:
                    raise
            time.sleep(REGISTER_RETRY_SECONDS)

    def announce_room(self, room: int) -> None:
        """Let decoders learn which data-parallel rank has a request, if they cannot tell."""
        record = self._record
        if record.dp_size == 1 or record.tp_rank:
            return
        if not record.follows_room:
            body = json.dumps({"bootstrap_room": room, "dp_rank": record.dp_rank})
            self._room_announcer.submit(self._post_room, body)
        elif room % record.dp_size != record.dp_rank:
            raise ValueError(
                "the request was routed to another data-parallel rank than its room implies; set "
                "SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1"
            )

    def collect_ended(self) -> None:
        """Conclude the requests whose leases have ended. This also shows that the engine runs."""
        for request_id, expired in self.producer.outcomes().items():
            sender = self.on_offer.pop(request_id, None)
            if sender:
                sender.conclude(_EXPIRED if expired else None)

    def tell_decoders(self, step: Step) -> None:
        """Report a stream's progress or its end to the decoders that follow it."""
        self.connector.bind(step)
        self.connector.step_written()
        self.connector.clear()

    def _post_room(self, body: str) -> None:
        try:
            bootstrap.call(self._server, "POST", "/register_dp_rank", self.options.timeout, body)
        except TransferError as error:
            log.warning("kvconn: could not say which rank has a request: %s", error)


class _Chunk(NamedTuple):
    """The pages of one `send`."""

    end: int  # The number of pages up to its last one, from the start of the prompt.
    written: Any  # The CUDA event that follows their writes, or None if they are written.


class Sender(BaseKVSender):
    """One request at a prefiller's rank. The scheduler's thread owns it."""

    def __init__(
        self,
        mgr: PrefillManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        self.kv_mgr = mgr
        self.bootstrap_room = bootstrap_room
        # SGLang sets this if the pages of the next `send` are written only after that event.
        self._next_send_wait_event: Any = None
        self._decoder_knows_rank = req_has_disagg_prefill_dp_rank
        self._id = mgr.new_request_id(bootstrap_room)
        self._state: int = KVPoll.Bootstrapping
        self._failure: str | None = None
        self._claim_by = time.monotonic() + envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self._prompt = Prompt((), b"")
        self._pages = np.empty(0, "<i4")  # Those that have been sent.
        self._unreported: deque[_Chunk] = deque()  # Decoders have not been told of these.
        self._total_pages = 0
        self._metadata_row = 0
        self._stream: bytes | None = None  # The lease, while decoders may follow it.
        self._first_sent_at = 0.0
        self._metric = KVTransferMetric()

    def open(self, input_ids: Sequence[int]) -> None:
        """Let decoders claim the prompt."""
        manager = self.kv_mgr
        try:
            check_room(self.bootstrap_room)
            self._prompt = manager.prompt_of(input_ids)
            tokens, context = self._prompt
            call = str(self.bootstrap_room)
            manager.producer.announce(self._id, manager.address, call, tokens, context=context)
            if not self._decoder_knows_rank:
                manager.announce_room(self.bootstrap_room)
        except ValueError as error:
            self.conclude(f"kvconn: {error}")

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        """Take the size of the whole prompt. A decoder skips the pages that it already has."""
        self._total_pages = num_kv_indices
        self._metadata_row = aux_index

    def send(
        self,
        kv_indices: np.ndarray,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
    ) -> None:
        """Let decoders read the prompt's next pages."""
        written = self._next_send_wait_event
        self._next_send_wait_event = None
        if self.poll() != KVPoll.WaitingForInput:
            return
        self._first_sent_at = self._first_sent_at or time.monotonic()
        self._pages = np.concatenate([self._pages, kv_indices], dtype="<i4")
        self._unreported.append(_Chunk(len(self._pages), written))
        try:
            if len(self._pages) >= self._total_pages:
                self._offer(state_indices)
            else:
                self._report_progress()
        except ValueError as error:
            self.conclude(f"kvconn: {error}")

    def poll(self) -> int:
        if self._state in _FINAL_STATES:
            return self._state
        self.kv_mgr.collect_ended()
        producer = self.kv_mgr.producer
        if self._state in (KVPoll.Bootstrapping, KVPoll.WaitingForInput):
            if not producer.is_announced(self._id):
                self.conclude(_GIVEN_UP)
            elif producer.is_claimed(self._id):
                self._state = KVPoll.WaitingForInput
            elif time.monotonic() > self._claim_by:
                self.conclude(_NO_DECODER)
        return self._state

    def conclude(self, failure: str | None) -> None:
        """End the request, unless it has ended. After this its pages may be reused."""
        if self._state in _FINAL_STATES:
            return
        self._failure = failure
        if failure is None:
            self._state = KVPoll.Success
            self._metric.transfer_latency_s = time.monotonic() - self._first_sent_at
        else:
            self._revoke()

    def abort(self) -> None:
        self.conclude(ABORT_REASON_REQUEST)

    def clear(self) -> None:
        if self._state not in _FINAL_STATES:
            self._revoke()

    def failure_exception(self) -> NoReturn:
        self.clear()
        raise_failure(self.bootstrap_room, self._failure)

    def failed_by_requested_abort(self) -> bool:
        return bool(self._failure == ABORT_REASON_REQUEST)

    def get_transfer_metric(self) -> KVTransferMetric:
        return self._metric

    def _report_progress(self) -> None:
        """Tell decoders of the chunks that are written.

        The overlap scheduler sends a chunk while the GPU still writes it. The next `send` then
        reports that chunk.
        """
        written_pages = 0
        while self._unreported:
            chunk = self._unreported[0]
            if chunk.written and not chunk.written.query():
                break
            written_pages = self._unreported.popleft().end
        if not written_pages:
            return
        manager = self.kv_mgr
        self._stream = manager.producer.begin(self._id)
        if self._stream:
            tokens = written_pages * manager.kv_args.page_size
            states = [NO_BLOCKS] * len(manager.kv_args.state_types)
            tables = (Table(0, self._pages[:written_pages].tobytes()), *states)
            manager.tell_decoders(Step(streams=[StreamStep(self._stream, tokens, tables)]))

    def _offer(self, state_indices: Sequence[Any] | None) -> None:
        for chunk in self._unreported:
            if chunk.written:
                chunk.written.synchronize()
        manager = self.kv_mgr
        args = manager.kv_args
        states = state_tables(manager.connector.cache, state_indices)
        ticket = manager.producer.offer(
            self._id,
            self._prompt.tokens,
            BlockTables([self._pages, *states]),
            context=self._prompt.context,
            written=True,  # SGLang has the first token by now.
            first_token=manager.metadata.read(self._metadata_row),
            announced=True,
        )
        if not ticket:
            self.conclude(_GIVEN_UP)
            return
        self._state = KVPoll.Transferring
        manager.on_offer[self._id] = self
        self._end_stream()
        nbytes = len(self._pages) * sum(args.kv_item_lens)
        for table, item_sizes in zip(states, args.state_item_lens, strict=True):
            nbytes += len(table) * sum(item_sizes)
        self._metric.transfer_total_bytes = nbytes

    def _revoke(self) -> None:
        self._state = KVPoll.Failed
        self.kv_mgr.producer.revoke(self._id)
        self.kv_mgr.on_offer.pop(self._id, None)
        self._end_stream()

    def _end_stream(self) -> None:
        if self._stream:
            self.kv_mgr.tell_decoders(Step(ended_streams=[self._stream]))
            self._stream = None


def _own_bootstrap_server() -> str:
    """Return the address of this prefiller's bootstrap server, which is on its first node."""
    parallel = get_parallel()
    port = get_disagg().disaggregation_bootstrap_port
    host = _LOOPBACK_OF_WILDCARD.get(get_serving().host, get_serving().host)
    if parallel.nnodes > 1:
        host = NetworkAddress.parse(parallel.dist_init_addr).host
        port = parallel.world_group.broadcast_object(port, src=0)  # A launcher may vary it by node.
    return str(NetworkAddress(host, port).to_host_port_str())

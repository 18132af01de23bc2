"""A decoder's rank, and its side of one request.

    State            Event                                   Next state       Effect
    ---------------  --------------------------------------  ---------------  --------------------
    Bootstrapping    `init`, with the prefiller's ranks      WaitingForInput
    WaitingForInput  `send_metadata`, with the pages         Transferring     It claims.
    Transferring     a claim is granted                      Transferring     A load starts.
    Transferring     all loads are confirmed                 Success          The metadata is set.
    unfinished       a miss, a failed load, or `abort`       Transferring     Loads are cancelled.
    Transferring     SGLang's waiting timeout                Transferring     Loads are cancelled.
    Transferring     no load is left after that              Failed           It releases.
    Success          `abort`                                 Failed           It releases.
    any              `clear` or `failure_exception`          Failed, if not   It waits for loads,
                                                             yet Success      and releases.

Only this rank writes its pages, and SGLang never hears of a failure while a load could still do so.
SGLang calls `failure_exception` on every rank once one has failed, so that call waits.

A claim that has succeeded is released only in `clear`, which SGLang calls once all ranks have
succeeded. An earlier release could end a lease that another rank has yet to claim.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST
from sglang.srt.environ import envs

from kvconn.cache.groups import NULL_BLOCK, BlockTables
from kvconn.connector import Step
from kvconn.engines.sglang.handoff.bootstrap import Directory, RankRecord
from kvconn.engines.sglang.handoff.manager import Manager, Prompt, check_room, raise_failure
from kvconn.engines.sglang.handoff.memory import Shard, state_tables
from kvconn.errors import TransferError
from kvconn.executor import Executor
from kvconn.handoff.consumer import Consumer
from kvconn.loads import Load, Result

log = logging.getLogger(__name__)

# SGLang polls each waiting request in every turn of its loop, and one look serves all of them.
LOOK_SECONDS = 0.0002

_TOO_LATE = "kvconn: the KV did not arrive within SGLang's waiting timeout"
_NO_REBOOTSTRAP = "kvconn: a retracted request cannot be prefilled again; send it anew"


class DecodeManager(Manager):
    """A decoder's rank, which also holds its claims and knows the prefillers."""

    serves = False

    def start(self, scheduler: Any, pool: Any, draft_pool: Any) -> None:
        super().start(scheduler, pool, draft_pool)
        self.consumer = Consumer(self.model, [self.connector.endpoint], self.options)
        self.prefill_info_table = Directory(self.options)  # SGLang reads it under this name.
        self.loading: dict[str, Receiver] = {}  # By the id of each load that has no Result yet.
        self._next_look = 0.0
        self._last_looker: Receiver | None = None

    def register_to_bootstrap(self) -> None:
        """A decoder has nothing to register."""

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        return self.prefill_info_table.get(bootstrap_addr) is not None

    def has_parallel_info(self, bootstrap_addr: str) -> bool:
        return self.try_ensure_parallel_info(bootstrap_addr)

    def _ensure_prefill_recompute_executor(self) -> Executor:
        """Return the threads on which SGLang asks a bootstrap server which rank has a request."""
        return self.prefill_info_table.executor

    def look_for_news(self, receiver: "Receiver") -> None:
        """Take the prefillers' replies and the loads' results, unless another request just has."""
        if receiver is self._last_looker or time.monotonic() >= self._next_look:
            self._last_looker = receiver
            self.consumer.receive(0)
            self.collect_results(0)
            self._next_look = time.monotonic() + LOOK_SECONDS

    def collect_results(self, timeout: float | None) -> None:
        for result in self.connector.poll(timeout):
            self.loading.pop(result.request_id).load_ended(result)


class Receiver(BaseKVReceiver):
    """One request at a decoder's rank. The scheduler's thread owns it.

    It has a claim on each of the prefiller's ranks that share its heads, and one load for each
    claim, except that it loads from only one of the ranks that hold the same KV.
    """

    require_staging = False  # SGLang reads this.

    def __init__(self, mgr: DecodeManager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr = mgr
        self.bootstrap_room = bootstrap_room
        self._server = bootstrap_addr
        self._state: int = KVPoll.Bootstrapping
        self._failure: str | None = None
        self._prompt = Prompt((), b"")
        self._peers: dict[str, RankRecord] = {}  # By the id of the claim and of its load.
        self._claimed = False
        self._unstarted: list[str] = []  # The loads that wait for their grants.
        self._running: set[str] = set()
        self._results: list[Result] = []
        self._tables = BlockTables()
        self._cached_tokens = 0  # The request already has the KV before this position.
        self._metadata_row = 0
        self._deadline = 0.0

    def open(self, input_ids: Sequence[int], is_rebootstrap: bool) -> None:
        """Take the request's prompt."""
        try:
            check_room(self.bootstrap_room)
        except ValueError as error:
            self._fail(f"kvconn: {error}")
        self._prompt = self.kv_mgr.prompt_of(input_ids)
        if is_rebootstrap:
            self._fail(_NO_REBOOTSTRAP)

    def init(self, prefill_dp_rank: int) -> None:
        """Choose the prefiller's ranks to claim from."""
        if self._state != KVPoll.Bootstrapping:
            return
        manager = self.kv_mgr
        try:
            prefiller = manager.prefill_info_table.latest[self._server]
            peers = peers_of(manager.shard, prefiller.ranks_of(prefill_dp_rank))
        except (KeyError, TransferError) as error:
            self._fail(f"kvconn: {error}")
            return
        self._peers = {manager.new_request_id(self.bootstrap_room): peer for peer in peers}
        self._state = KVPoll.WaitingForInput

    def send_metadata(
        self,
        kv_indices: np.ndarray,
        aux_index: int,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        """Take the pages to fill, and claim the prompt. The prefiller starts once it hears that."""
        if self._state != KVPoll.WaitingForInput:
            return
        manager = self.kv_mgr
        self._cached_tokens = decode_prefix_len or 0
        cached_pages = np.full(self._cached_tokens // manager.kv_args.page_size, NULL_BLOCK)
        pages = np.concatenate([cached_pages, kv_indices])
        self._tables = BlockTables([pages, *state_tables(manager.connector.cache, state_indices)])
        self._metadata_row = aux_index
        waiting_seconds = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        self._deadline = time.monotonic() + waiting_seconds
        self._state = KVPoll.Transferring
        self._claimed = True
        for claim_id, peer in self._peers.items():
            manager.consumer.claim_early(
                claim_id,
                peer.address,
                str(self.bootstrap_room),
                self._prompt.tokens,
                context=self._prompt.context,
                arrival_seconds=waiting_seconds,  # No recompute can follow a miss here.
            )
        by_heads = {peer.first_heads: claim_id for claim_id, peer in self._peers.items()}
        self._unstarted = list(by_heads.values())

    def poll(self) -> int:
        if self._state != KVPoll.Transferring:
            return self._state
        self.kv_mgr.look_for_news(self)
        if self._failure is None:
            try:
                self._advance()
            except (TransferError, ValueError) as error:
                self._fail(f"kvconn: {error}")
        return self._state

    def abort(self) -> None:
        """Fail even after a success, since SGLang may still keep the request waiting."""
        self._fail(ABORT_REASON_REQUEST)

    def clear(self) -> None:
        """Return once nothing more can be written, and let the prefiller have its pages back."""
        self._cancel_loads()
        while self._running:
            self.kv_mgr.collect_results(timeout=None)  # Every wait of a load has a deadline.
        self._release()
        if self._state != KVPoll.Success:
            self._state = KVPoll.Failed

    def failure_exception(self) -> NoReturn:
        reason = self._failure
        self.clear()
        raise_failure(self.bootstrap_room, reason)

    def load_ended(self, result: Result) -> None:
        self._running.remove(result.request_id)
        self._results.append(result)
        if result.error or self._failure:
            self._fail(f"kvconn: {result.error}")

    def _advance(self) -> None:
        """Start the loads that can start, and succeed if all is there. A miss raises."""
        manager = self.kv_mgr
        for claim_id in self._peers:
            grant = manager.consumer.current_grant(claim_id)
            if grant and claim_id in self._unstarted:
                self._start(Load(claim_id, grant, self._tables, start=self._cached_tokens))
        if not self._unstarted and not self._running:
            # Until a rank that is not read has finished too, a release would fail its prefill.
            rows = [manager.consumer.first_token(claim_id) for claim_id in self._peers]
            if all(rows):
                manager.metadata.write(self._metadata_row, rows[0] or b"")
                self._succeed()
                return
        if time.monotonic() > self._deadline:
            self._fail(_TOO_LATE)

    def _start(self, load: Load) -> None:
        manager = self.kv_mgr
        manager.connector.bind(Step([load]))
        self._unstarted.remove(load.request_id)
        self._running.add(load.request_id)
        manager.loading[load.request_id] = self
        manager.connector.clear()

    def _succeed(self) -> None:
        self._state = KVPoll.Success
        results = self._results
        log.info(
            "kvconn: room %s loaded %d tokens over %s: %d bytes, %d of them during the prefill",
            self.bootstrap_room,
            len(self._prompt.tokens) - self._cached_tokens,
            "+".join(sorted({str(result.backend) for result in results})),
            sum(result.nbytes for result in results),
            sum(result.streamed_bytes for result in results),
        )

    def _fail(self, reason: str) -> None:
        """Keep the first reason, and fail as soon as no load is running."""
        self._failure = self._failure or reason
        self._cancel_loads()
        if not self._running:
            self._state = KVPoll.Failed
            self._release()

    def _cancel_loads(self) -> None:
        for load_id in self._running:
            self.kv_mgr.connector.cancel(load_id)

    def _release(self) -> None:
        consumer = self.kv_mgr.consumer
        while self._peers:
            claim_id, peer = self._peers.popitem()
            if self._claimed:
                consumer.release(claim_id)
            else:  # The prefiller would wait for a claim until its timeout.
                consumer.release_call(peer.address, str(self.bootstrap_room))


def peers_of(shard: Shard, ranks: Sequence[RankRecord]) -> Sequence[RankRecord]:
    """Return the prefiller's ranks whose part of the heads overlaps that of a decoder's rank."""
    if len(ranks) % shard.size and shard.size % len(ranks):
        raise TransferError(
            f"the prefiller's attention has {len(ranks)} ranks and this decoder's {shard.size}, "
            "but one number must divide the other"
        )
    first = shard.rank * len(ranks) // shard.size
    return ranks[first : first + max(len(ranks) // shard.size, 1)]

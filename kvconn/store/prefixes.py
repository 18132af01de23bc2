"""The scheduler's side of a store: what to load, what to save, and when blocks are free again."""

import hashlib
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, overload

from kvconn.cache.groups import BlockTables
from kvconn.cache.identity import model_digest
from kvconn.config.options import STORE, Options
from kvconn.errors import Failure, TransferError
from kvconn.loads import Grant, Result
from kvconn.rank import Endpoint
from kvconn.store.backends import open_store
from kvconn.store.keys import CHUNK_TOKENS, TAIL_STEP, HashChain, Marks, Prefix, root_hash
from kvconn.store.lookup import Lookup, Lookups
from kvconn.store.save import SLOW, Save
from kvconn.store.saves import Saves, Series
from kvconn.store.ticket import (
    StoreTicket,
    check_store_ticket,
    read_store_ticket,
    write_store_ticket,
)

log = logging.getLogger(__name__)

# Each of these gets one warning in a while. An outage, which shows in many ways, is all the rest.
TOPICS = "damaged", "later release", "evicted", "full", "slow"
WARN_SECONDS = 600
CHECK_SECONDS = 0.05


@dataclass
class _Prompt:
    lookup: Lookup
    epoch: bytes
    series: Series
    asked: int = 0  # saves have been made up to here
    points: set[int] = field(default_factory=set)


class Prefixes:
    """One for each engine, called from one thread. `ranks` has every Connector's `endpoint`."""

    def __init__(
        self,
        model: Mapping[str, str],
        ranks: Sequence[Endpoint],
        parsed: Options | None = None,
        **options: Any,
    ) -> None:
        self._options = settings = parsed or Options.parse(options)
        if not ranks or not all(rank.store_name for rank in ranks):
            raise ValueError(
                "Prefixes needs the endpoints of Connectors that have the option store"
            )
        self._saves, self._secret = Saves(ranks), settings.secret
        layout = hashlib.sha256(b"".join(sorted(self._saves.parts))).digest()
        self._own = StoreTicket(model_digest(model), layout, 0, b"", b"")
        self._prompts: dict[str, _Prompt] = {}
        self._warned: dict[str, float] = {}
        self._store, parts = open_store(settings), list(self._saves.parts.values())
        self._lookups = Lookups(self._store, parts, settings.timeout, self._recovered)
        # What is not stored, an engine can rebuild only from where all groups' blocks end.
        groups = ranks[0].cache.groups
        sizes = [group.block_size for group in groups if group.stored]
        self.alignment = math.lcm(*sizes) if len(sizes) < len(groups) else 1

    def look_up(
        self,
        request_id: str,
        tokens: Sequence[int],
        *,
        context: bytes = b"",
        marks: Marks = (),
        ticket: str | None = None,
    ) -> None:
        """Start finding the prompt's longest stored prefix, in place of any earlier lookup.

        `context` is whatever else all of the KV depends on, and a mark is what it depends on from
        a position onward. With a prefiller's `ticket`, the whole prompt is waited for; one that
        does not fit raises TransferError.
        """
        voucher = self._own if ticket is None else read_store_ticket(self._secret, ticket)
        root = root_hash(self._own.model, self._options.store_namespace, voucher.epoch, context)
        chain = HashChain(root, tokens, marks, time.time_ns())
        if ticket is not None:
            check_store_ticket(voucher, self._own._replace(prompt=_last_link(chain)))
        self.release(request_id)
        deadline, step = (
            time.monotonic() + self._options.timeout,
            math.lcm(TAIL_STEP, self.alignment),
        )
        lookup = Lookup(chain, deadline, ticket is not None, step)
        self._prompts[request_id] = _Prompt(lookup, voucher.epoch, Series(request_id))
        self._lookups.submit(lookup)

    @overload
    def grant(self, request_id: str, timeout: None = None) -> Grant: ...
    @overload
    def grant(self, request_id: str, timeout: float) -> Grant | None: ...
    def grant(self, request_id: str, timeout: float | None = None) -> Grant | None:
        """What was found, which may be no tokens, or None if `timeout` passes first."""
        lookup = self._prompt(request_id).lookup
        until = time.monotonic() + (math.inf if timeout is None else timeout)
        while not lookup.done.is_set():
            now = time.monotonic()
            if self._down() or now > lookup.deadline:
                lookup.done.set()
            elif now >= until:
                return None
            lookup.done.wait(min(until - now, CHECK_SECONDS))
        chain, resume = lookup.chain, 0 if self._down() else lookup.resume
        if resume and self._lookups.needs_checkpoints:
            return Grant(
                chain.prefix(lookup.found)._replace(checkpoint=chain.checkpoint(resume)), resume
            )
        return Grant(chain.prefix(resume), resume)

    def save(
        self,
        request_id: str,
        blocks: Sequence[int] | BlockTables,
        computed: int,
        *,
        hand_off: bool = False,
    ) -> Save | None:
        """What to store in a step that leaves `computed` tokens of the prompt in `blocks`.

        Leave the Save's positions alone until `ended` names it. `hand_off` stores every token.
        """
        prompt = self._prompt(request_id)
        chain = prompt.lookup.chain
        unit = CHUNK_TOKENS if computed < chain.tokens else 1 if hand_off else TAIL_STEP
        stop, start = min(computed, chain.tokens) // unit * unit, _covered(prompt)
        if stop <= start:
            return None
        start -= start % CHUNK_TOKENS
        save = self._order(prompt, blocks, start, chain.prefix(stop), hand_off)
        prompt.asked = stop if save else prompt.asked
        return save

    def offer(self, request_id: str) -> str:
        """A ticket for a prompt that is stored, or being stored, with `hand_off`."""
        prompt = self._prompt(request_id)
        chain = prompt.lookup.chain
        ends = (
            chain.tokens in {prompt.lookup.resume, *prompt.points}
            or not self._lookups.needs_checkpoints
        )
        if prompt.series.failed or not ends or _covered(prompt) < chain.tokens:
            raise TransferError(f"the store {self._options.store} did not take the prompt")
        return write_store_ticket(self._secret, self._own._replace(prompt=_last_link(chain)))

    def report(self, result: Result) -> None:
        """Take one rank's result of a load or a save."""
        if result.backend != STORE:
            return
        if result.error:
            self._warn(result.error)
        if not self._saves.report(result) and result.error:
            self._lookups.shun(result.unusable_keys)
            if prompt := self._prompts.get(result.request_id):
                prompt.lookup.found = prompt.lookup.resume = 0

    def ended(self) -> list[tuple[Save, str | None]]:
        """The saves that every rank has reported, each once, with the error if one failed."""
        return self._saves.take_ended()

    def release(self, request_id: str) -> None:
        """Forget a request. Its saves go on. Harmless if there is no lookup."""
        if prompt := self._prompts.pop(request_id, None):
            prompt.lookup.done.set()

    def reset(self) -> None:
        """The weights may have changed: forget all requests, and go on under keys of our own."""
        self.use_private_keys(self._own.resets + 1)

    def allow_lag(self, tokens: int) -> None:
        """Let open saves hold the blocks of so many more tokens, as their results come late."""
        self._saves.allow_lag(tokens)

    def blocks_read(self, save: Save) -> list[int]:
        """Return the blocks that an open save reads, which the engine must keep until it ends."""
        return self._saves.blocks(save)

    def outage(self) -> Failure | None:
        """Return why the store cannot be used just now, if it cannot."""
        trouble = self._lookups.trouble()
        return Failure(trouble) if trouble else None

    def close(self) -> None:
        self._lookups.close()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompt(self, request_id: str) -> _Prompt:
        if request_id not in self._prompts:
            raise ValueError(f"request {request_id!r} has no lookup; call look_up first")
        return self._prompts[request_id]

    def wanted_checkpoints(self, request_id: str, hand_off: bool) -> list[int]:
        """The prompt's end, and where it branches off from what is stored, as others then may."""
        lookup = self._prompt(request_id).lookup
        end, branch = (n - n % lookup.step for n in (lookup.chain.tokens, lookup.found))
        return sorted({branch, lookup.chain.tokens if hand_off else end})

    def save_checkpoint(
        self, request_id: str, tables: BlockTables, position: int, hand_off: bool
    ) -> Save | None:
        """Store the windows and states with which the prompt can go on from `position`."""
        prompt = self._prompt(request_id)
        chain = prompt.lookup.chain
        if not 0 < position <= chain.tokens or position in {prompt.lookup.resume, *prompt.points}:
            return None
        prefix = Prefix(position, (), 0, chain.checkpoint(position))
        if save := self._order(prompt, tables, position, prefix, hand_off):
            prompt.points.add(position)
        return save

    def _order(
        self,
        prompt: _Prompt,
        blocks: Sequence[int] | BlockTables,
        start: int,
        prefix: Prefix,
        must: bool,
    ) -> Save | None:
        if prompt.series.failed or prompt.epoch != self._own.epoch or self._down():
            return None
        seconds = self._options.lease if must else self._options.timeout
        if not (save := self._saves.open(prompt.series, blocks, start, prefix, seconds, must)):
            self._warn(SLOW)
        return save

    def use_private_keys(self, resets: int) -> None:
        for request_id in list(self._prompts):
            self.release(request_id)
        self._own = self._own._replace(resets=resets, epoch=os.urandom(16))

    def missing_chunks(self, request_id: str, found: int) -> Sequence[bytes]:
        """The chunks that a lookup has shown to be out of reach."""
        chain = self._prompt(request_id).lookup.chain
        stop = chain.tokens - chain.tokens % TAIL_STEP
        missed = found < stop and not self._lookups.trouble()
        return chain.prefix(stop).hashes[found // CHUNK_TOKENS :] if missed else ()

    def _down(self) -> bool:
        if cause := self._lookups.trouble():
            self._warn(cause)
        return bool(cause)

    def _warn(self, cause: str) -> None:
        topic, now = next((t for t in TOPICS if t in cause), "down"), time.monotonic()
        if now - self._warned.get(topic, -math.inf) > WARN_SECONDS:
            self._warned[topic] = now
            log.warning("kvconn: the store %s is costing hits: %s", self._options.store, cause)

    def _recovered(self) -> None:
        self._warned.pop("down", None)
        log.info("kvconn: the store %s is back", self._options.store)


def _covered(prompt: _Prompt) -> int:
    return max(prompt.asked, prompt.lookup.found)


def _last_link(chain: HashChain) -> bytes:
    return b"".join(chain.prefix(chain.tokens).hashes[-1:])

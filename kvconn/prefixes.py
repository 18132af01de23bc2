"""The scheduler's side of a store: what to load, what to save, and when blocks are free again."""

import hashlib
import itertools
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, overload

from kvconn.backends.store import Save
from kvconn.backends.store.writer import SLOW
from kvconn.cache.parts import parts
from kvconn.cache.plan import used_blocks
from kvconn.cache.tracks import Tables
from kvconn.errors import TransferError
from kvconn.loading import Result
from kvconn.lookups import Lookup, Lookups
from kvconn.options import STORE, Options
from kvconn.protocol.chains import CHUNK_TOKENS, TAIL_STEP, Chain, Marks, Prefix, root_link
from kvconn.protocol.claims import Grant
from kvconn.protocol.messages import Endpoint
from kvconn.protocol.tickets import model_digest
from kvconn.protocol.vouchers import Voucher, check_voucher, read_voucher, write_voucher
from kvconn.secret import load_secret
from kvconn.stores import open_store

log = logging.getLogger(__name__)

# Each of these gets one warning in a while. An outage, which shows in many ways, is all the rest.
TOPICS = "damaged", "later release", "evicted", "full", "slow"
WARN_SECONDS = 600
CHECK_SECONDS = 0.05


@dataclass
class _Prompt:
    lookup: Lookup
    epoch: bytes
    asked: int = 0  # saves have been made up to here
    last_save: int = 0
    queued: int = 0
    failed: bool = False
    points: set[int] = field(default_factory=set)


@dataclass
class _Saving:
    save: Save
    prompt: _Prompt
    ranks_left: int
    tokens: int
    error: str | None = None


class Prefixes:
    """One for each engine, called from one thread. `ranks` has every Connector's `endpoint`."""

    def __init__(self, model: Mapping[str, str], ranks: Sequence[Endpoint], **options: Any) -> None:
        self._options = settings = Options.parse(options)
        if not ranks or not all(rank.store_name for rank in ranks):
            raise ValueError(
                "Prefixes needs the endpoints of Connectors that have the option store"
            )
        holders, every = defaultdict(list), {}
        for rank in ranks:
            for part in parts(rank.cache):
                holders[part.digest].append(rank.store_name)
                every[part.digest] = part
        self._shared = {part: names for part, names in holders.items() if len(names) > 1}
        self._cache = min((rank.cache for rank in ranks), key=lambda cache: cache.num_blocks)
        self._ranks, self._secret = len(ranks), load_secret(settings.secret_file)
        layout = hashlib.sha256(b"".join(sorted(holders))).digest()
        self._own = Voucher(model_digest(model), layout, 0, b"", b"")
        self._prompts: dict[str, _Prompt] = {}
        self._saving: dict[int, _Saving] = {}
        self._numbers, self._queued = itertools.count(1), 0
        self._room = self._cache.num_blocks * self._cache.block_size // 4
        self._ended: list[tuple[Save, str | None]] = []
        self._warned: dict[str, float] = {}
        self._store = open_store(settings)
        self._lookups = Lookups(self._store, [*every.values()], settings.timeout, self._recovered)
        self._tracks = list({part.track.table: part.track for part in every.values()}.values())
        # What is not stored, an engine can rebuild only from where all groups' blocks end.
        groups = self._cache.groups
        self._unit = (
            1
            if all(g.stored for g in groups)
            else math.lcm(*(g.block_size for g in groups if g.stored))
        )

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
        voucher = self._own if ticket is None else read_voucher(self._secret, ticket)
        root = root_link(self._own.model, self._options.store_namespace, voucher.epoch, context)
        chain = Chain(root, tokens, marks, time.time_ns())
        if ticket is not None:
            check_voucher(voucher, self._own._replace(prompt=_last_link(chain)))
        self.release(request_id)
        deadline, step = time.monotonic() + self._options.timeout, math.lcm(TAIL_STEP, self._unit)
        lookup = Lookup(chain, deadline, ticket is not None, step)
        self._prompts[request_id] = _Prompt(lookup, voucher.epoch)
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
        if resume and self._lookups.pointed:
            return Grant(chain.prefix(lookup.found)._replace(point=chain.point(resume)))
        return Grant(chain.prefix(resume))

    def save(
        self,
        request_id: str,
        blocks: Sequence[int] | Tables,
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
        save = self._order(
            request_id, blocks, start - start % CHUNK_TOKENS, chain.prefix(stop), hand_off
        )
        prompt.asked = stop if save else prompt.asked
        return save

    def offer(self, request_id: str) -> str:
        """A ticket for a prompt that is stored, or being stored, with `hand_off`."""
        prompt = self._prompt(request_id)
        chain = prompt.lookup.chain
        pointless = self._lookups.pointed and chain.tokens not in {
            prompt.lookup.resume,
            *prompt.points,
        }
        if prompt.failed or pointless or _covered(prompt) < chain.tokens:
            raise TransferError(f"the store {self._options.store} did not take the prompt")
        return write_voucher(self._secret, self._own._replace(prompt=_last_link(chain)))

    def report(self, result: Result) -> None:
        """Take one rank's result of a load or a save."""
        if result.backend != STORE:
            return
        if result.error:
            self._warn(result.error)
        if saving := self._saving.get(result._save):
            self._saved(saving, result.error)
        elif result.error:
            self._lookups.shun(result._unusable)
            if prompt := self._prompts.get(result.request_id):
                prompt.lookup.found = prompt.lookup.resume = 0

    def ended(self) -> list[tuple[Save, str | None]]:
        """The saves that every rank has reported, each once, with the error if one failed."""
        ended, self._ended = self._ended, []
        return ended

    def release(self, request_id: str) -> None:
        """Forget a request. Its saves go on. Harmless if there is no lookup."""
        if prompt := self._prompts.pop(request_id, None):
            prompt.lookup.done.set()

    def reset(self) -> None:
        """The weights may have changed: forget all requests, and go on under keys of our own."""
        self._withdraw(self._own.resets + 1)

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

    def _wanted_points(self, request_id: str, hand_off: bool) -> list[int]:
        """The prompt's end, and where it branches off from what is stored, as others then may."""
        lookup = self._prompt(request_id).lookup
        end, branch = (n - n % lookup.step for n in (lookup.chain.tokens, lookup.found))
        return sorted({branch, lookup.chain.tokens if hand_off else end})

    def _save_point(
        self, request_id: str, tables: Tables, position: int, hand_off: bool
    ) -> Save | None:
        """Store the windows and states with which the prompt can go on from `position`."""
        prompt = self._prompt(request_id)
        chain = prompt.lookup.chain
        if not 0 < position <= chain.tokens or position in {prompt.lookup.resume, *prompt.points}:
            return None
        prefix = Prefix(position, (), 0, chain.point(position))
        if save := self._order(request_id, tables, position, prefix, hand_off):
            prompt.points.add(position)
        return save

    def _held(self, blocks: Sequence[int] | Tables, start: int, prefix: Prefix) -> list[int]:
        """The blocks that a save reads."""
        held: list[int] = []
        for track in self._tracks:
            if track.group.keeps_all != bool(prefix.point):
                first, stop = track.rows(0 if prefix.point else start, prefix.tokens)
                table = Tables.of(blocks)[track.table]
                cache = track.cache._replace(num_blocks=self._cache.num_blocks)
                held += used_blocks(cache, table, first, stop - first).tolist()
        return held

    def _order(
        self,
        request_id: str,
        blocks: Sequence[int] | Tables,
        start: int,
        prefix: Prefix,
        hand_off: bool,
    ) -> Save | None:
        prompt = self._prompt(request_id)
        if prompt.failed or prompt.epoch != self._own.epoch or self._down():
            return None
        tokens = len(self._held(blocks, start, prefix)) * self._cache.block_size
        if self._queued > prompt.queued and self._queued + tokens > self._room and not hand_off:
            self._warn(SLOW)
            return None
        number = next(self._numbers)
        seconds = self._options.lease if hand_off else self._options.timeout
        order = number, prompt.last_save, seconds, self._shared
        own = blocks if isinstance(blocks, Tables) else list(blocks)
        save, prompt.last_save = Save(request_id, own, start, prefix, *order), number
        self._saving[number] = _Saving(save, prompt, self._ranks, tokens)
        self._queued += tokens
        prompt.queued += tokens
        return save

    def _withdraw(self, resets: int) -> None:
        for request_id in list(self._prompts):
            self.release(request_id)
        self._own = self._own._replace(resets=resets, epoch=os.urandom(16))

    def _allow_lag(self, tokens: int) -> None:
        """Results come back some steps late, however fast the store is."""
        self._room += min(tokens, self._room)

    def _links_beyond(self, request_id: str, found: int) -> Sequence[bytes]:
        """The chunks that a lookup has shown to be out of reach."""
        chain = self._prompt(request_id).lookup.chain
        stop = chain.tokens - chain.tokens % TAIL_STEP
        missed = found < stop and not self._lookups.trouble()
        return chain.prefix(stop).links[found // CHUNK_TOKENS :] if missed else ()

    def _saved(self, saving: _Saving, error: str | None) -> None:
        saving.error, saving.ranks_left = saving.error or error, saving.ranks_left - 1
        saving.prompt.failed |= bool(error)
        if not saving.ranks_left:
            del self._saving[saving.save._number]
            self._queued -= saving.tokens
            saving.prompt.queued -= saving.tokens
            self._ended.append((saving.save, saving.error))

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


def _last_link(chain: Chain) -> bytes:
    return b"".join(chain.prefix(chain.tokens).links[-1:])

"""The scheduler's side of a store: what to load, what to save, and when blocks are free again.

An engine adapter takes each request through these calls:

    look_up   when the request arrives, to start the search for its longest stored prefix
    grant     to learn what was found; the Grant goes to every rank in a Load
    save      in each step that computes part of the prompt; the Save goes to every rank
    offer     on a prefiller, for the ticket of a hand-off through the store
    release   when the request ends

Every rank's Result comes back through `report`, and `ended` then names the saves whose blocks are
free.
"""

import hashlib
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, overload

from kvconn.cache.groups import BlockTables
from kvconn.cache.identity import media_digest, model_digest
from kvconn.cache.spec import CacheSpec
from kvconn.config.options import STORE, Options
from kvconn.config.secret import NO_SECRET
from kvconn.errors import Cause, Failure, OutOfThreads, TransferError
from kvconn.loads import Grant, Result
from kvconn.rank import Endpoint
from kvconn.store.client import StoreClient
from kvconn.store.keys import CHUNK_TOKENS, TAIL_STEP, ExtraKeys, HashChain, Prefix, root_hash
from kvconn.store.lookup import Lookup, LookupThread
from kvconn.store.save import DROPPED, OpenSaves, PromptSaves, Save
from kvconn.store.ticket import (
    StoreTicket,
    check_store_ticket,
    read_store_ticket,
    write_store_ticket,
)

OUTAGE_CHECK_SECONDS = 0.05  # How often `grant` checks for an outage while it waits.
PRIVATE_EPOCH_BYTES = 16


@dataclass
class _StoredPrompt:
    """A request's lookup, and the saves made for it since. The scheduler's thread owns it."""

    lookup: Lookup
    chain: HashChain  # That of the lookup, followed by any generated tokens that are to be saved.
    # This part of every key is empty for shared keys, and random for an engine's private keys.
    # For a prompt with media, the digest of the processor's files follows. With a store ticket,
    # the epoch is the prefiller's.
    epoch: bytes
    has_own_keys: bool  # Under a prefiller's other keys, this engine only loads.
    saves: PromptSaves
    # A prompt with media is also looked up without that digest, as the first release stored it and
    # as text is stored. Saves ignore this lookup, so they copy what it finds to the prompt's keys.
    fallback: Lookup | None = None
    saved_tokens: int = 0  # Saves have been made up to here, though they may not have ended.
    saved_checkpoints: set[int] = field(default_factory=set)

    @property
    def lookups(self) -> list[Lookup]:
        return [self.lookup, self.fallback] if self.fallback else [self.lookup]

    def covered_tokens(self) -> int:
        """Return how many tokens' chunks are in the store or on their way to it."""
        return max(self.saved_tokens, self.lookup.chunk_tokens)

    def has_checkpoint(self, position: int) -> bool:
        """Return whether the checkpoint at `position` is in the store or on its way to it."""
        return position == self.lookup.hit_tokens or position in self.saved_checkpoints


class Prefixes:
    """An engine's lookups and saves. Each engine has one, and calls it from one thread.

    `ranks` has the `endpoint` of every Connector in the engine.
    """

    alignment: int
    """A load must end at a multiple of this many tokens. It is 1 for most models."""

    def __init__(
        self,
        model: Mapping[str, str],
        ranks: Sequence[Endpoint],
        parsed: Options | None = None,
        **options: object,
    ) -> None:
        self._options = parsed or Options.parse(options)
        if not ranks or not all(rank.store_name for rank in ranks):
            raise ValueError(
                "Prefixes needs the endpoints of Connectors that have the option store"
            )
        self._saves = OpenSaves(ranks)
        self._secret = self._options.secret_if_available()  # Only tickets need it.
        layout = hashlib.sha256(b"".join(sorted(self._saves.shards))).digest()
        # This is what the engine's tickets say, apart from the prompt.
        self._identity = StoreTicket(model_digest(model), layout, resets=0, epoch=b"", prompt=b"")
        self._media_digest = media_digest(model)
        self._prompts: dict[str, _StoredPrompt] = {}
        shards = list(self._saves.shards.values())
        self._needs_checkpoints = not all(shard.full_attention for shard in shards)
        self.alignment = _alignment(ranks[0].cache)
        self._client = StoreClient(self._options, warn_each_outage=True)
        try:
            self._lookups = LookupThread(self._client, shards, self._options.timeout)
        except OutOfThreads:
            self._client.close()
            raise

    def look_up(
        self,
        request_id: str,
        tokens: Sequence[int],
        *,
        context: bytes = b"",
        marks: ExtraKeys = (),
        ticket: str | None = None,
    ) -> None:
        """Start finding the prompt's longest stored prefix, in place of any earlier lookup.

        `context` is whatever all of the KV depends on besides the tokens, such as a LoRA adapter.
        Each of `marks` is a position and something that the KV depends on from there, such as an
        image. With a prefiller's `ticket`, the lookup waits for the whole prompt to be stored. A
        ticket that does not fit this engine or this prompt raises TransferError.
        """
        theirs = None if ticket is None else read_store_ticket(self._ticket_secret(), ticket)
        own_epoch = self._identity.epoch + (self._media_digest if marks else b"")
        epoch = theirs.epoch if theirs else own_epoch
        lookup = self._new_lookup(epoch, context, tokens, marks, hand_off=theirs is not None)
        has_own_keys = epoch == own_epoch
        prompt = _StoredPrompt(lookup, lookup.chain, epoch, has_own_keys, PromptSaves(request_id))
        if theirs:
            check_store_ticket(theirs, self._ticket_for(prompt))
            self._check_media_processor(theirs)
        elif own_epoch != self._identity.epoch:
            prompt.fallback = self._new_lookup(self._identity.epoch, context, tokens, marks)
        self.release(request_id)
        self._prompts[request_id] = prompt
        for lookup in prompt.lookups:
            self._lookups.submit(lookup)

    @overload
    def grant(self, request_id: str, timeout: None = None) -> Grant: ...
    @overload
    def grant(self, request_id: str, timeout: float) -> Grant | None: ...
    def grant(self, request_id: str, timeout: float | None = None) -> Grant | None:
        """Return what the lookup found, which may be no tokens, or None if `timeout` passes."""
        lookups = self._prompt(request_id).lookups
        give_up_at = math.inf if timeout is None else time.monotonic() + timeout
        if not all(self._wait_for(lookup, give_up_at) for lookup in lookups):
            return None
        lookup = max(lookups, key=lambda lookup: lookup.hit_tokens)  # The first wins a tie.
        tokens = 0 if self._warn_of_outage() else lookup.hit_tokens
        if tokens and self._needs_checkpoints:
            # The checkpoint may lie inside a chunk, whose key depends on all of that chunk.
            chunks = lookup.chain.prefix(lookup.chunk_tokens)
            return Grant(chunks._replace(checkpoint=lookup.chain.checkpoint(tokens)), tokens)
        return Grant(lookup.chain.prefix(tokens), tokens)

    def save(
        self,
        request_id: str,
        blocks: Sequence[int] | BlockTables,
        computed: int,
        *,
        hand_off: bool = False,
    ) -> Save | None:
        """Return what to store in a step that leaves `computed` tokens of the prompt in `blocks`.

        The engine must leave the Save's positions alone until `ended` names the Save. With
        `hand_off`, the prompt is stored to its very last token, and the limit on the blocks that
        unfinished saves may hold does not apply.
        """
        prompt = self._prompt(request_id)
        chain = prompt.chain
        if computed < chain.tokens:
            stop = _round_down(computed, CHUNK_TOKENS)
        elif hand_off:
            stop = chain.tokens
        else:
            stop = _round_down(chain.tokens, TAIL_STEP)
        covered = prompt.covered_tokens()
        if stop <= covered:
            return None
        start = _round_down(covered, CHUNK_TOKENS)
        save = self._open_save(prompt, blocks, start, chain.prefix(stop), hand_off)
        if save:
            prompt.saved_tokens = stop
        return save

    def offer(self, request_id: str) -> str:
        """Return the ticket for a prompt that is stored, or being stored, with `hand_off`."""
        prompt = self._prompt(request_id)
        chain = prompt.lookup.chain
        lacks_chunks = prompt.covered_tokens() < chain.tokens
        lacks_checkpoint = self._needs_checkpoints and not prompt.has_checkpoint(chain.tokens)
        if prompt.saves.failed or lacks_chunks or lacks_checkpoint:
            raise TransferError(f"the store {self._options.store} did not take the prompt")
        return write_store_ticket(self._ticket_secret(), self._ticket_for(prompt))

    def report(self, result: Result) -> None:
        """Take one rank's result of a load or a save. Those of direct hand-offs are ignored."""
        if result.backend != STORE:
            return
        failure = result.failure
        if failure:
            self._client.warn(failure)
        is_save = self._saves.report(result)
        if failure and not is_save:
            self._client.deny(result.unusable_keys)
            # Saves skip what the lookup found. Some of that may be gone, so they must not skip it.
            if prompt := self._prompts.get(result.request_id):
                for lookup in prompt.lookups:
                    lookup.chunk_tokens = 0
                    lookup.hit_tokens = 0

    def ended(self) -> list[tuple[Save, str | None]]:
        """Return the saves that every rank has reported, each once, with its error if it failed."""
        return self._saves.take_ended()

    def release(self, request_id: str) -> None:
        """Forget a request, if it has a lookup. Its open saves go on."""
        if prompt := self._prompts.pop(request_id, None):
            for lookup in prompt.lookups:
                lookup.done.set()

    def reset(self) -> None:
        """Forget all requests and stop sharing with other engines, as the weights may be new."""
        self.use_private_keys(self._identity.resets + 1)

    def close(self) -> None:
        self._lookups.close()
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The methods below serve the vLLM adapter, and are not part of the public interface.

    def use_private_keys(self, resets: int) -> None:
        """Forget all requests, and from now on use keys that no other engine looks up.

        A decoder that has had as many `resets` can still load this engine's KV by a store ticket.
        """
        for request_id in list(self._prompts):
            self.release(request_id)
        epoch = os.urandom(PRIVATE_EPOCH_BYTES)
        self._identity = self._identity._replace(resets=resets, epoch=epoch)

    def extend(self, request_id: str, tokens: Sequence[int]) -> None:
        """Add generated tokens to a prompt's end, so that later saves treat them as part of it."""
        prompt = self._prompt(request_id)
        prompt.chain = prompt.chain.extended(tokens)

    def allow_lag(self, tokens: int) -> None:
        """Let unfinished saves hold blocks for `tokens` more tokens, up to half of the cache.

        An engine that schedules ahead hears of a save some steps late, however fast the store is.
        """
        self._saves.allow_lag(tokens)

    def blocks_read(self, save: Save) -> list[int]:
        """Return the blocks that an open save reads, which the engine must keep until it ends."""
        return self._saves.blocks_read(save)

    def outage(self) -> Failure | None:
        """Return why the store cannot be used just now, or None if it can."""
        return self._client.outage()

    def why_incomplete(self) -> Failure:
        """Explain a lookup that had a ticket, and that has just ended without the whole prompt."""
        store = self._options.store
        if outage := self._client.outage():
            return Failure(f"the store {store} is degraded: {outage.message}", outage.cause)
        return Failure(
            f"no more of the prefiller's KV reached {store} within {self._options.timeout:g} s. "
            "If the prefiller is up and has logged no failed save, its writes are slow; "
            "raise the option timeout on this decoder",
            Cause.STORE_SLOW,
        )

    def wanted_checkpoints(self, request_id: str, hand_off: bool) -> list[int]:
        """Return the positions of a prompt at which a checkpoint is worth saving, in order.

        One is the prompt's end. The other is where the prompt branches off from what is stored,
        since other prompts are likely to branch off there too. It is 0 if nothing was found.
        """
        lookup = self._prompt(request_id).lookup
        branch = _round_down(lookup.chunk_tokens, lookup.checkpoint_step)
        end = lookup.chain.tokens
        if not hand_off:
            end = _round_down(end, lookup.checkpoint_step)
        return sorted({branch, end})

    def save_checkpoint(
        self, request_id: str, tables: BlockTables, position: int, hand_off: bool
    ) -> Save | None:
        """Return a save of the windows and states with which the prompt goes on from `position`.

        There is none if that checkpoint is already stored, or if the store cannot take it now.
        """
        prompt = self._prompt(request_id)
        chain = prompt.chain
        if not 0 < position <= chain.tokens or prompt.has_checkpoint(position):
            return None
        prefix = Prefix(position, hashes=(), access_time=0, checkpoint=chain.checkpoint(position))
        save = self._open_save(prompt, tables, position, prefix, hand_off)
        if save:
            prompt.saved_checkpoints.add(position)
        return save

    def missing_chunks(self, request_id: str, found: int) -> Sequence[bytes]:
        """Return the hashes of the chunks that a lookup missed after the `found` tokens.

        During an outage there are none, since a miss then says nothing about what is stored.
        """
        chain = self._prompt(request_id).lookup.chain
        stop = _round_down(chain.tokens, TAIL_STEP)
        if found >= stop or self._client.outage():
            return ()
        return chain.prefix(stop).hashes[found // CHUNK_TOKENS :]

    def _prompt(self, request_id: str) -> _StoredPrompt:
        if request_id not in self._prompts:
            raise ValueError(f"request {request_id!r} has no lookup; call look_up first")
        return self._prompts[request_id]

    def _ticket_secret(self) -> bytes:
        if self._secret is None:
            raise TransferError(NO_SECRET, cause=Cause.SECRET)
        return self._secret

    def _new_lookup(
        self,
        epoch: bytes,
        context: bytes,
        tokens: Sequence[int],
        marks: ExtraKeys,
        hand_off: bool = False,
    ) -> Lookup:
        root = root_hash(self._identity.model, self._options.store_namespace, epoch, context)
        return Lookup(
            chain=HashChain(root, tokens, marks, time.time_ns()),
            deadline=time.monotonic() + self._options.timeout,
            hand_off=hand_off,
            checkpoint_step=math.lcm(TAIL_STEP, self.alignment),
        )

    def _ticket_for(self, prompt: _StoredPrompt) -> StoreTicket:
        return self._identity._replace(epoch=prompt.epoch, prompt=prompt.lookup.chain.prompt_hash())

    def _check_media_processor(self, theirs: StoreTicket) -> None:
        """A prefiller of the first release does not say how it processes media, and is trusted."""
        has_digest = len(theirs.epoch) > PRIVATE_EPOCH_BYTES
        if has_digest and not theirs.epoch.endswith(self._media_digest):
            message = "the prefiller has other files for its media processor; give both the same"
            raise TransferError(message, cause=Cause.OTHER_MODEL)

    def _wait_for(self, lookup: Lookup, give_up_at: float) -> bool:
        """Return whether the lookup is done, after waiting for it until `give_up_at`.

        The lookup thread may hang in a call, so this also ends a lookup that is overdue.
        """
        while not lookup.done.is_set():
            now = time.monotonic()
            if self._warn_of_outage() or now > lookup.deadline:
                lookup.done.set()
            elif now >= give_up_at:
                return False
            else:
                lookup.done.wait(min(give_up_at - now, OUTAGE_CHECK_SECONDS))
        return True

    def _open_save(
        self,
        prompt: _StoredPrompt,
        blocks: Sequence[int] | BlockTables,
        start: int,
        prefix: Prefix,
        hand_off: bool,
    ) -> Save | None:
        if prompt.saves.failed or not prompt.has_own_keys or self._warn_of_outage():
            return None
        seconds = self._options.lease if hand_off else self._options.timeout
        save = self._saves.open(
            prompt.saves, blocks, start, prefix, seconds=seconds, required=hand_off
        )
        if save is None:
            self._client.warn(DROPPED)
        return save

    def _warn_of_outage(self) -> bool:
        """Return whether the store has an outage, and warn if so, as it now affects a request."""
        outage = self._client.outage()
        if outage:
            self._client.warn(outage)
        return outage is not None


def _alignment(cache: CacheSpec) -> int:
    """Return the number of tokens at whose multiples a load may end.

    The engine rebuilds any cache group that a store leaves out. It can do so only from a position
    that is a block boundary in every stored group.
    """
    if all(group.stored for group in cache.groups):
        return 1
    return math.lcm(*(group.block_size for group in cache.groups if group.stored))


def _round_down(tokens: int, step: int) -> int:
    return tokens - tokens % step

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
import hmac
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Self, overload

from kvconn.cache.groups import BlockTables
from kvconn.cache.identity import media_digest, model_digest
from kvconn.config.options import STORE, Options
from kvconn.config.secret import NO_SECRET
from kvconn.errors import Cause, Failure, OutOfThreads, TransferError
from kvconn.loads import Grant, Result
from kvconn.rank import Endpoint
from kvconn.store.keys import CHUNK_TOKENS, TAIL_STEP, ExtraKeys, HashChain, Prefix, root_hash
from kvconn.store.lookup import Lookups
from kvconn.store.prompt import StoredPrompt, load_alignment, round_down
from kvconn.store.save import DROPPED, OpenSaves, PromptSaves, Save
from kvconn.store.search import Lookup
from kvconn.store.speeds import Speeds
from kvconn.store.ticket import (
    StoreTicket,
    check_store_ticket,
    read_store_ticket,
    write_store_ticket,
)
from kvconn.store.tiers import Tiers

OUTAGE_CHECK_SECONDS = 0.05  # How often `grant` checks for an outage while it waits.
PRIVATE_EPOCH_BYTES = 16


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
        self._identity = StoreTicket(
            model=model_digest(model),
            layout=layout,
            resets=0,
            epoch=b"",
            prompt=b"",
            sealed=self._options.encrypt,
        )
        self._media_digest = media_digest(model)
        self._prompts: dict[str, StoredPrompt] = {}
        shards = list(self._saves.shards.values())
        self._needs_checkpoints = not all(shard.full_attention for shard in shards)
        self.alignment = load_alignment(ranks[0].cache)
        # With several tiers, a failed load marks its tier down too.
        self.tiers = Tiers(self._options, warn_each_outage=not self._options.far_stores)
        self.speeds = Speeds(len(self.tiers.clients))
        try:
            self._lookups = Lookups(self.tiers, self.speeds, shards)
        except OutOfThreads:
            self.tiers.close()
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
        prompt = StoredPrompt(lookup, lookup.chain, epoch, has_own_keys, PromptSaves(request_id))
        if theirs:
            check_store_ticket(theirs, self._ticket_for(prompt))
            self._check_media_processor(theirs)
        elif own_epoch != self._identity.epoch:
            prompt.fallback = self._new_lookup(self._identity.epoch, context, tokens, marks)
        if earlier := self._prompts.get(request_id):
            prompt.load_failed = earlier.load_failed
        self.release(request_id)
        self._prompts[request_id] = prompt
        for lookup in prompt.lookups:
            # Sampling can overlook a gap. A hand-off has some, and a failed load may have met one.
            lookup.exact = lookup.hand_off or prompt.load_failed
            self._lookups.submit(lookup)

    @overload
    def grant(self, request_id: str, timeout: None = None) -> Grant: ...
    @overload
    def grant(self, request_id: str, timeout: float) -> Grant | None: ...
    def grant(self, request_id: str, timeout: float | None = None) -> Grant | None:
        """Return what the lookup found, which may be no tokens, or None if `timeout` passes."""
        prompt = self._prompt(request_id)
        give_up_at = math.inf if timeout is None else time.monotonic() + timeout
        if not all(self._wait_for(lookup, give_up_at) for lookup in prompt.lookups):
            return None
        if self._warn_of_outage():
            return Grant(prompt.lookup.chain.prefix(0), 0)
        return prompt.grant(self._needs_checkpoints)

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
            stop = round_down(computed, CHUNK_TOKENS)
        elif hand_off:
            stop = chain.tokens
        else:
            stop = round_down(chain.tokens, TAIL_STEP)
        covered = prompt.covered_tokens() if self._trusts_hit(hand_off) else prompt.saved_tokens
        if stop <= covered:
            return None
        start = round_down(covered, CHUNK_TOKENS)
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
            raise TransferError(f"the store {self.tiers} did not take the prompt")
        return write_store_ticket(self._ticket_secret(), self._ticket_for(prompt))

    def report(self, result: Result) -> None:
        """Take one rank's result of a load or a save. Those of direct hand-offs are ignored."""
        if result.backend != STORE:
            return
        for wait in result.tier_waits:
            self.speeds.note_load(wait)
        is_save = self._saves.report(result)
        failure = result.failure
        if failure is None:
            return
        self.tiers.report(result.tier, failure, of_load=not is_save)
        if not is_save:
            self.tiers.clients[result.tier].deny(result.unusable_keys)
            if prompt := self._prompts.get(result.request_id):
                prompt.note_failed_load()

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
        self.tiers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The methods below, `tiers` and `speeds` serve the vLLM adapter, and are not public.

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
        """Return why no tier of the store can be used just now, or None if one can."""
        return self.tiers.outage()

    def farthest_tier(self, request_id: str) -> int:
        """Return the farthest tier that has a part of a request's hit."""
        prompt = self._prompts.get(request_id)
        return max(prompt.best_lookup().hit.far_keys.values(), default=0) if prompt else 0

    def why_incomplete(self) -> Failure:
        """Explain a lookup that had a ticket, and that has just ended without the whole prompt."""
        if outages := self.tiers.outages():
            tier = min(outages)
            outage = outages[tier]
            store = self.tiers.clients[tier].options.store
            return Failure(f"the store {store} is degraded: {outage.message}", outage.cause)
        return Failure(
            f"no more of the prefiller's KV reached {self.tiers} "
            f"within {self._options.timeout:g} s. "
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
        branch = round_down(lookup.hit.chunk_tokens, lookup.checkpoint_step)
        end = lookup.chain.tokens
        if not hand_off:
            end = round_down(end, lookup.checkpoint_step)
        return sorted({branch, end})

    def save_checkpoint(
        self, request_id: str, tables: BlockTables, position: int, hand_off: bool
    ) -> Save | None:
        """Return a save of the windows and states with which the prompt goes on from `position`.

        There is none if that checkpoint is already stored, or if the store cannot take it now.
        """
        prompt = self._prompt(request_id)
        chain = prompt.chain
        if not 0 < position <= chain.tokens or position in prompt.saved_checkpoints:
            return None
        if self._trusts_hit(hand_off) and prompt.has_checkpoint(position):
            return None
        prefix = Prefix(position, hashes=(), access_time=0, checkpoint=chain.checkpoint(position))
        save = self._open_save(prompt, tables, position, prefix, hand_off)
        if save:
            prompt.saved_checkpoints.add(position)
        return save

    def missing_chunks(self, request_id: str, found: int) -> Sequence[bytes]:
        """Return the hashes of the chunks that a lookup missed after the `found` tokens.

        There are none if some tier was not asked, since a miss then says nothing of what is stored.
        """
        lookup = self._prompt(request_id).lookup
        chain = lookup.chain
        stop = round_down(chain.tokens, TAIL_STEP)
        if found >= stop or lookup.passed_over or self.tiers.outages():
            return ()
        return chain.prefix(stop).hashes[found // CHUNK_TOKENS :]

    def _prompt(self, request_id: str) -> StoredPrompt:
        if request_id not in self._prompts:
            raise ValueError(f"request {request_id!r} has no lookup; call look_up first")
        return self._prompts[request_id]

    def _trusts_hit(self, hand_off: bool) -> bool:
        """Return whether a save may skip what its lookup found.

        A hand-off must reach every tier, since the decoder may share only one of them.
        """
        return not (hand_off and self.tiers.several)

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

    def _ticket_for(self, prompt: StoredPrompt) -> StoreTicket:
        digest = prompt.lookup.chain.prompt_hash()
        if self._identity.sealed:  # Anyone can read a ticket, and could confirm a guessed prompt.
            digest = hmac.digest(self._ticket_secret(), b"kvconn sealed ticket" + digest, "sha256")
        return self._identity._replace(epoch=prompt.epoch, prompt=digest)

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
        prompt: StoredPrompt,
        blocks: Sequence[int] | BlockTables,
        start: int,
        prefix: Prefix,
        hand_off: bool,
    ) -> Save | None:
        if prompt.saves.failed or not prompt.has_own_keys or self._warn_of_outage():
            return None
        down_tiers = self.tiers.outages()
        save = self._saves.open(
            prompt.saves,
            blocks,
            start,
            prefix,
            seconds=self._options.lease if hand_off else self._options.timeout,
            hand_off=hand_off,
            of_answer=prompt.chain is not prompt.lookup.chain,
            down_tiers=tuple(down_tiers),
        )
        if save is None:
            self.tiers.clients[0].warn(DROPPED)
        return save

    def _warn_of_outage(self) -> bool:
        """Warn of each tier that is down, as it now affects a request. Return whether all are."""
        outages = self.tiers.outages()
        for tier, outage in outages.items():
            self.tiers.clients[tier].warn(outage)
        return len(outages) == len(self.tiers.clients)

"""What a weight update or a reset means for an engine's requests, tickets and store.

There are two signs that an engine's KV may no longer be what other engines compute:

    An update   `weights.py` has found that the weights changed. They get a new name, and
                `stale.py` deals with the KV that the old ones left behind.
    A reset     The user has cleared all caches, external ones included. That may stand for a
                change that kvconn cannot see, so the engine counts its resets.

After either, the store goes on under other keys. A ticket carries both the name and the count.
"""

import logging
from collections.abc import Callable

from kvconn.engines.requests import LoadSource, RequestTable
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.decode import DecodeSide
from kvconn.engines.vllm.prompt import Prompt, PromptRules, State
from kvconn.engines.vllm.stale import StaleKV
from kvconn.engines.vllm.store import StoreSide
from kvconn.engines.vllm.weights import Weights, other_weights
from kvconn.errors import Cause, Failure
from kvconn.store.ticket import unequal_resets

log = logging.getLogger(__name__)

UPDATED = Failure("this engine's weights were updated after the prefill", Cause.OTHER_MODEL)


class Updates:
    """Counts resets, and keeps the weights' name in `rules`. The scheduler's thread owns it."""

    def __init__(
        self,
        core: compat.EngineCore,
        config: compat.VllmConfig,
        *,
        pool: compat.BlockPool,
        requests: RequestTable[Prompt],
        rules: PromptRules,
        decode: DecodeSide,
        store: StoreSide | None,
        stop_sharing: Callable[[State, Failure], None],
    ) -> None:
        self.resets = 0
        self._reset_failed = False
        self._pool = pool
        self._requests = requests
        self._rules = rules
        self._decode = decode
        self._store = store
        self._stale = StaleKV(core.scheduler, pool, stop_sharing)
        self._weights = Weights(core, config, self._weights_changed, self._adapter_loaded)

    def close(self) -> None:
        self._weights.close()

    @property
    def weights(self) -> str:
        """The name of the weights, or "" if they have never been updated."""
        return self._rules.weights

    def refresh(self) -> None:
        """Bring the weights' name up to date, before a new prompt is described with it."""
        self._weights.check()
        self._rules.weights = self._weights.name

    def add_request(self, state: State) -> None:
        self._stale.add_request(state, self._requests.unfinished())

    def mismatch(self, resets: int, weights: str) -> Failure | None:
        """Return why a prefiller with these `resets` and `weights` may compute other KV."""
        # A change that kvconn cannot see must not reach the store.
        if self._store and resets != self.resets:
            return Failure(unequal_resets(resets, self.resets), Cause.OTHER_MODEL)
        if weights != self._rules.weights:
            return other_weights(weights, self._rules.weights)
        return None

    def reset(self) -> bool:
        """Count a reset. Return False if the caller must try again."""
        # vLLM's reset fails while blocks are in use, and its caller then repeats it. Engines
        # compare their numbers of resets, so a repeated attempt must not count as another reset.
        if not self._reset_failed:
            self.resets += 1
        self._reset_failed = self._pool.get_usage() > 0
        if self._store is None:
            return True
        self._store.reset(self.resets, self._requests.unfinished())
        # A load that began before the reset would put the old weights' KV into the cache.
        return not self._requests.any_loading_from(LoadSource.STORE)

    def _adapter_loaded(self, lora: compat.LoRARequest) -> None:
        self._rules.adapters.note_loaded(lora)
        self._stale.adapter_loaded(lora, self._requests.unfinished())

    def _weights_changed(self) -> None:
        self._rules.weights = self._weights.name
        log.warning("kvconn: the weights have changed, so no KV from before is used or shared")
        unfinished = self._requests.unfinished()
        self._stale.weights_changed(unfinished)
        for state in unfinished:
            if state.claim:
                self._decode.refuse(state, UPDATED)
        if self._store:
            self._store.weights_changed(self.resets, unfinished)

"""What a weight update leaves behind in vLLM, and how that is kept from being shared or reused.

vLLM keeps all of these across an update, unless its user clears them:

    Left behind                            What kvconn does
    -------------------------------------  -------------------------------------------------------
    Blocks in the prefix cache             It evicts them.
    A load that has yet to be used         It has vLLM discard the load, and start the prompt anew.
    A request that has computed some KV    The request goes on, as it would without kvconn. It gets
                                           no ticket, and nothing more of it is saved or reused.
    An image in the encoder's cache        Any request that has the image is treated likewise.

A request whose LoRA adapter is replaced in place goes on with the new one, and is treated likewise.
"""

import os
from collections.abc import Callable, Iterable

from vllm.v1.request import RequestStatus

from kvconn.engines.requests import Phase
from kvconn.engines.vllm import compat
from kvconn.engines.vllm.prompt import State
from kvconn.errors import Cause, Failure

MIXED = Failure("some of its KV comes from the weights before an update", Cause.OTHER_MODEL)
REPLACED = Failure("its adapter was replaced while it was in use", Cause.OTHER_PROMPT)


class StaleKV:
    """Holds the images that earlier weights encoded. The scheduler's thread owns it."""

    def __init__(
        self,
        scheduler: compat.Scheduler,
        pool: compat.BlockPool,
        stop_sharing: Callable[[State, Failure], None],
    ) -> None:
        self._stop_sharing = stop_sharing
        self._scheduler = scheduler
        self._pool = pool
        self._stale_images: set[str] = set()

    def weights_changed(self, unfinished: Iterable[State]) -> None:
        """Deal with all that is left behind. This must be called between two steps."""
        self._pool.evict_blocks({block.block_id for block in self._pool.blocks})
        self._stale_images = set(self._scheduler.encoder_cache_manager.cached)
        for state in unfinished:
            request = state.prompt.request
            is_our_load = state.phase in (Phase.LOADING, Phase.LOAD_ENDED)
            if is_our_load and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                compat.discard_load(self._scheduler, request)
            if request.num_computed_tokens or self._has_stale_image(request):
                self._set_apart(state, MIXED)

    def adapter_loaded(self, lora: compat.LoRARequest, unfinished: Iterable[State]) -> bool:
        """Deal with the requests whose adapter `lora` replaces. Return whether there are any."""
        replaced = [state for state in unfinished if _replaces(lora, state.prompt.request)]
        for state in replaced:
            self._set_apart(state, REPLACED)
        return bool(replaced)

    def add_request(self, state: State, unfinished: Iterable[State]) -> None:
        request = state.prompt.request
        if self._has_stale_image(request):
            self._set_apart(state, MIXED)
        lora = request.lora_request
        if lora and lora.load_inplace and self.adapter_loaded(lora, unfinished):
            self._set_apart(state, REPLACED)  # A step that has both requests uses either adapter.

    def _has_stale_image(self, request: compat.Request) -> bool:
        if not (self._stale_images and request.mm_features):
            return False
        self._stale_images &= self._scheduler.encoder_cache_manager.cached.keys()
        return any(item.identifier in self._stale_images for item in request.mm_features)

    def _set_apart(self, state: State, reason: Failure) -> None:
        """Stop sharing a request's KV, also with the other requests of this engine."""
        self._stop_sharing(state, reason)
        compat.change_salt(state.prompt.request, os.urandom(16).hex())


def _replaces(lora: compat.LoRARequest, request: compat.Request) -> bool:
    """Return whether `lora` has the id of the request's adapter, and another path."""
    used = request.lora_request
    if used is None:
        return False
    return used.lora_int_id == lora.lora_int_id and used.lora_path != lora.lora_path

"""Which prompts with images, video or audio may be shared.

The scheduler sees no media, but only the name that vLLM's front end gave each item. Ordinarily that
is a hash of the item, of the options for its processing, and of the model's path. This module knows
the cases in which the name does not stand for the KV. Only the front end can tell a hash from a
client's own name, so a request needs the mark of `compat.mark_hashed_media` to be shared.
"""

import logging

from vllm import envs

from kvconn.engines.vllm import compat
from kvconn.errors import Cause, TransferError

log = logging.getLogger(__name__)

NOT_HASHED = (
    "vLLM did not hash a request's media itself, so kvconn cannot tell what they hold; "
    "send the media with no uuid and no mm_hashes"
)
SHIFTED = "mrope_position_delta stands for media that this engine was not sent; send it the media"
# Under M-RoPE, a worker works out a new request's positions from all its tokens. Some models search
# those for the markers of media, which a generated token may look like. These take the places of
# media from the request instead.
SAFE_MROPE_ARCHITECTURES = {
    "Glm4vForConditionalGeneration",
    "Glm4vMoeForConditionalGeneration",
    "Qwen2VLForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
}


class MediaRules:
    """What an engine's flags mean for prompts with media. It never changes."""

    def __init__(self, config: compat.VllmConfig) -> None:
        self._model = config.model_config
        self._flags_doubt = _doubt_from_flags(config)

    @property
    def path_rule(self) -> str:
        return (
            "vLLM hashes the model's path into its names for media, so prompts with media are "
            f"shared only with engines that also call the model {self._model.model!r}"
        )

    def log_limits(self) -> None:
        """Say at start-up which prompts with media this engine will not share."""
        multimodal = self._model.multimodal_config
        if multimodal is None:
            return
        if self._flags_doubt:
            log.warning("kvconn: prompts with media are never shared: %s", self._flags_doubt)
            return
        log.info("kvconn: %s", self.path_rule)

    def check(self, request: compat.Request) -> None:
        """Raise a TransferError if the request's media keep it from being shared."""
        doubt = self._doubt(request)
        if doubt:
            raise TransferError(doubt, cause=Cause.OTHER_PROMPT)

    def may_search_tokens(self, request: compat.Request) -> bool:
        """Return whether the request's positions may change if generated tokens join its prompt."""
        if not (request.mm_features and self._model.uses_mrope):
            return False
        return self._model.architecture not in SAFE_MROPE_ARCHITECTURES

    def _doubt(self, request: compat.Request) -> str | None:
        if not request.mm_features:
            return SHIFTED if self._shifts_positions(request) else None
        if self._flags_doubt:
            return self._flags_doubt
        is_marked = compat.MEDIA_HASHED in (request.trace_headers or ())
        return None if is_marked else NOT_HASHED

    def _shifts_positions(self, request: compat.Request) -> bool:
        """Return whether vLLM would compute a prompt without media at other positions than usual.

        It does so for a decoder that gets the prefiller's tokens without the media behind them.
        """
        params = request.kv_transfer_params
        if not isinstance(params, dict) or not params.get("mrope_position_delta"):
            return False
        # A request that stands for a rejected call has no media either, but computes nothing.
        return self._model.uses_mrope and not request.abort_immediately


def _doubt_from_flags(config: compat.VllmConfig) -> str | None:
    model = config.model_config
    multimodal = model.multimodal_config
    if multimodal is None:
        return None
    if not multimodal.mm_processor_cache_gb and not config.cache_config.enable_prefix_caching:
        return (
            "with --no-enable-prefix-caching and --mm-processor-cache-gb 0, vLLM numbers media "
            "and does not hash them. Turn either cache on"
        )
    if envs.VLLM_USE_RUST_FRONTEND:
        return (
            "with VLLM_USE_RUST_FRONTEND, kvconn cannot see whether a client named the media. "
            "Unset the variable"
        )
    if multimodal.is_multimodal_pruning_enabled() and model.uses_mrope:
        # Under this flag, the positions after an image are corrected in the same way.
        return (
            "with --video-pruning-rate, vLLM corrects this model's positions only while it "
            "computes the media, which a load would skip. Remove the flag"
        )
    return None

"""Which requests can begin with their prefiller's token, as far as is known when they arrive."""

import enum
import logging

from kvconn.engines.vllm import compat, sampling
from kvconn.engines.vllm.cache import SchedulerBlocks
from kvconn.engines.vllm.causality import Reach
from kvconn.engines.vllm.identity import has_drafter
from kvconn.engines.vllm.media import MediaRules
from kvconn.engines.vllm.params import transfer_params

log = logging.getLogger(__name__)

MAX_LOGPROBS = 128  # A ticket passes through HTTP. This many add about 2 kB to it.


class Skip(enum.StrEnum):
    """Why a decoder sampled a first token itself. The values are labels in metrics."""

    OFF = "off"  # The option is off here, or vLLM is not as kvconn expects.
    ENGINE = "engine"  # This model or a setting of this engine rules it out.
    REQUEST = "request"  # The request asks for something that a ticket cannot carry.
    ONE_TOKEN = "one_token"  # The request has room for only one token.
    APPENDED = "appended"  # A router has put the token into the prompt.
    NO_LOAD = "no_load"  # The ticket missed, or this engine had the prompt.
    ABSENT = "absent"  # The prefiller sent none, or none before the load had ended.
    SAMPLING = "sampling"  # It was sampled with other parameters, or for another sample.
    USED = "used"  # Another request has had this random draw.
    GRAMMAR = "grammar"  # The request's grammar refuses it.
    NO_ROOM = "no_room"  # The cache might have no block for it.


class TokenRules:
    """Says which of an engine's requests can give or take a first token. It never changes."""

    def __init__(
        self,
        config: compat.VllmConfig,
        blocks: SchedulerBlocks,
        reach: Reach,
        hooks: compat.OutputHooks | None,
    ) -> None:
        self.config = config
        self._media = MediaRules(config)
        self.groups = len(blocks.groups)
        self.engine_skip = _engine_skip(config, blocks, reach, hooks)
        # A decoder that loads the whole prompt and then gets no token computes the last position
        # again, for which a window may lack a block. A drafter's last KV depends on the token.
        all_full = all(group.full_attention for group in blocks.groups)
        self.whole_prompts = all_full and not has_drafter(config) and not self.engine_skip

    def skip(self, request: compat.Request) -> Skip | None:
        """Return why a request that has just arrived can neither give nor take a token."""
        if self.engine_skip:
            return self.engine_skip
        params = request.sampling_params
        if params is None or compat.skips_external_kv(request) or params.trace_decode_token_ids:
            return Skip.REQUEST
        if not 0 <= (params.num_logprobs or 0) <= MAX_LOGPROBS:
            return Skip.REQUEST
        return None

    def skip_in_decoder(self, request: compat.Request) -> Skip | None:
        """Return why a request that has just arrived cannot take a token."""
        skip = self.skip(request)
        if skip:
            return skip
        model = self.config.model_config
        room = model.max_model_len - request.num_prompt_tokens
        if min(request.max_tokens, room) <= 1:
            return Skip.ONE_TOKEN
        if transfer_params(request).get("do_remote_decode"):  # Its reply is to have a ticket.
            return Skip.REQUEST
        if self._media.may_search_tokens(request):
            return Skip.ENGINE
        # One engine would verify drafts for the second token, and here there are none. That changes
        # what a seed draws, and the count of drafts that a reply may hold.
        depends_on_drafts = sampling.is_seeded(request) or request.spec_decode_metrics is not None
        if self.config.speculative_config and depends_on_drafts:
            return Skip.ENGINE
        return None


def _engine_skip(
    config: compat.VllmConfig,
    blocks: SchedulerBlocks,
    reach: Reach,
    hooks: compat.OutputHooks | None,
) -> Skip | None:
    if hooks is None:
        return Skip.OFF
    model = config.model_config
    obstacles = {
        "a recurrent model's prefiller stops before the last token": blocks.has_state,
        "this model's prompt would attend to that token": reach >= Reach.PROMPT,
        "a custom logits processor may have to see each step": model.logits_processors,
        "a ticket carries no watermark": config.watermark_config,
        "a ticket carries no sampling mask": model.return_sampling_mask,
        "a ticket carries no routed experts": hooks.returns_worker_data,
        "vLLM's model runner V1 would lose that token": compat.uses_runner_v1(config),
    }
    for reason, applies in obstacles.items():
        if applies:
            log.info("kvconn: decoders will sample the first token themselves: %s", reason)
            return Skip.ENGINE
    return None

"""Whether a position's KV depends on what comes after it in the prompt.

In most models it does not, and that is what lets two prompts share a prefix. Where it does, the
whole prompt goes into the context, so KV passes only between equal prompts. That is exact, since
the tokens that are left to compute then attend to the very KV that a single pass would have made.
"""

import enum
import logging

import torch

from kvconn.engines.vllm import compat
from kvconn.errors import Cause, Failure, TransferError

log = logging.getLogger(__name__)


class Reach(enum.IntEnum):
    """How far ahead a model's KV can depend. Each member includes those before it."""

    CAUSAL = enum.auto()
    IMAGE = enum.auto()  # To the end of an image.
    PROMPT = enum.auto()  # To the end of the prompt.
    BATCH = enum.auto()  # To the longest sequence of the steps so far, so no KV can be shared.


_LIMITS = {
    Reach.IMAGE: "this model attends both ways in an image, so a prompt with one shares no prefix",
    Reach.PROMPT: "this model attends both ways in a prompt, so only equal prompts share KV",
    Reach.BATCH: (
        "this model's dynamic RoPE depends on the other requests, so no KV is shared. Set "
        "--max-model-len to at most max_position_embeddings, or use --model-impl vllm"
    ),
}

NOT_ONE_PASS = Failure(
    "its prompt attends both ways, and vLLM does not compute it in one pass", Cause.OTHER_PROMPT
)


def find_reach(core: compat.EngineCore, config: compat.VllmConfig) -> Reach:
    """Ask the config and every worker's layers, and log what follows for sharing."""
    reach = max(_reach_in_config(config), *core.model_executor.collective_rpc(_reach_in_layers))
    if reach is not Reach.CAUSAL:
        log.warning("kvconn: %s", _LIMITS[reach])
    return reach


def check_reach(reach: Reach) -> None:
    """Raise TransferError if no prompt of such a model can be shared."""
    if reach is Reach.BATCH:
        raise TransferError(_LIMITS[reach], cause=Cause.OTHER_MODEL)


def attends_ahead(reach: Reach, request: compat.Request) -> bool:
    """Return whether any of a prompt's KV depends on later positions."""
    return reach >= Reach.PROMPT or (reach is Reach.IMAGE and bool(request.mm_features))


def starts_wrong(reach: Reach, request: compat.Request, cached_tokens: int) -> bool:
    """Return whether a request that is being admitted will get KV that is not its prompt's.

    vLLM's prefix cache holds the KV of other prompts. After a preemption, vLLM computes the output
    so far in one pass with the prompt, which then attends to it.
    """
    return reach >= Reach.PROMPT and bool(cached_tokens or request.num_output_tokens)


def stops_short(reach: Reach, request: compat.Request, stop: int) -> bool:
    """Return whether a step that ends at `stop` hides tokens from those that attend to them."""
    if reach is Reach.IMAGE:
        places = (item.mm_position for item in request.mm_features or ())
        return any(place.offset < stop < place.offset + place.length for place in places)
    return reach >= Reach.PROMPT and stop < request.num_prompt_tokens


def _reach_in_config(config: compat.VllmConfig) -> Reach:
    model = config.model_config
    if model.is_diffusion or not getattr(model.hf_text_config, "is_causal", True):
        return Reach.PROMPT
    return Reach.IMAGE if model.is_mm_prefix_lm else Reach.CAUSAL


def _reach_in_layers(worker: compat.Worker) -> Reach:
    """Look at the model that a worker has built, in that worker's process."""
    modules: list[torch.nn.Module] = list(worker.get_model().modules())
    if any(compat.rescales_by_length(module) for module in modules):
        return Reach.BATCH
    if any(compat.caches_and_attends_both_ways(module) for module in modules):
        return Reach.PROMPT
    return Reach.CAUSAL

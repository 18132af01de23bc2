"""The methods of vLLM's that kvconn wraps, where vLLM offers no hook."""

import functools
from collections.abc import Callable
from typing import Any

from kvconn.engines.vllm.compat.protocols import FrontEndRequest
from kvconn.engines.vllm.compat.version import log

ChooseRank = Callable[[int | None], int]  # vLLM's own choice, given the rank that is preferred.

# The front end sets this key in a rendered prompt, and then in the request's trace headers. Those
# reach the scheduler with every kind of request, and a client can set only the standard ones.
MEDIA_HASHED = "kvconn-media-hashed"


def steer_data_parallel_requests(steer: Callable[[FrontEndRequest, ChooseRank], int]) -> None:
    """Put `steer` around the front end's choice of a data-parallel rank for each request."""
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    choose_engine = DPLBAsyncMPClient.get_core_engine_for_request

    def choose_steered_engine(client: Any, request: FrontEndRequest) -> object:
        engines = client.core_engines
        if request.data_parallel_rank is not None or request.resumable:
            return choose_engine(client, request)

        def choose(preferred: int | None) -> int:
            if preferred is not None and preferred < len(engines):  # Ranks can be removed.
                request.data_parallel_rank = preferred
            return engines.index(choose_engine(client, request))

        return engines[steer(request, choose)]

    DPLBAsyncMPClient.get_core_engine_for_request = choose_steered_engine


@functools.cache
def mark_hashed_media() -> None:
    """Make the front end mark each request whose media it has itself named, all by their content.

    A name does not show this. vLLM may hash a client's `uuid` in place of the item, and a client
    may send finished hashes. A request that takes any other way to the scheduler has no mark.
    """
    from vllm.multimodal.parse import parse_mm_uuids
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.engine.input_processor import InputProcessor

    render_media = BaseRenderer._process_multimodal
    make_request = InputProcessor.process_inputs

    def render_marked_media(
        renderer: Any, prompt: Any, mm_data: Any, mm_uuids: Any, *args: Any, **kwargs: Any
    ) -> Any:
        rendered = render_media(renderer, prompt, mm_data, mm_uuids, *args, **kwargs)
        uuids = [uuid for items in parse_mm_uuids(mm_uuids).values() for uuid in items or ()]
        rendered[MEDIA_HASHED] = all(uuid is None for uuid in uuids)
        return rendered

    def make_marked_request(
        processor: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
    ) -> Any:
        request = make_request(processor, request_id, prompt, *args, **kwargs)
        if request.mm_features and _has_hashed_media(prompt):
            request.trace_headers = {**(request.trace_headers or {}), MEDIA_HASHED: "1"}
        return request

    BaseRenderer._process_multimodal = render_marked_media
    InputProcessor.process_inputs = make_marked_request


def _has_hashed_media(prompt: object) -> bool:
    if not isinstance(prompt, dict):
        return False
    if "type" in prompt:
        return prompt.get(MEDIA_HASHED, False)
    # A program may also pass a prompt that vLLM has yet to render.
    return "multi_modal_data" in prompt and not prompt.get("multi_modal_uuids")


@functools.cache
def profile_all_threads() -> None:
    """Make vLLM's torch profiler record every thread.

    By default torch records only the thread that started it, and vLLM has no flag to change that.
    """
    try:
        from torch._C._profiler import _ExperimentalConfig
        from vllm.profiler.wrapper import TorchProfilerWrapper

        defaults = {"experimental_config": _ExperimentalConfig(profile_all_threads=True)}
        set_kwargs = TorchProfilerWrapper.set_profiler_kwargs
    except (AttributeError, ImportError, TypeError) as error:
        log.warning("kvconn: profiles will lack its background threads: %s", error)
        return

    def set_kwargs_with_defaults(profiler: object, given: dict[str, Any] | None) -> None:
        set_kwargs(profiler, defaults | (given or {}))

    TorchProfilerWrapper.set_profiler_kwargs = set_kwargs_with_defaults

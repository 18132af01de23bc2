"""The methods of vLLM's that kvconn wraps, where vLLM offers no hook."""

import functools
from collections.abc import Callable
from typing import Any

from kvconn.engines.vllm.compat.protocols import FrontEndRequest
from kvconn.engines.vllm.compat.version import log

ChooseRank = Callable[[int | None], int]  # vLLM's own choice, given the rank that is preferred.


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

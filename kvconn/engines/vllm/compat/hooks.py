"""The methods of vLLM's that kvconn wraps, where vLLM offers no hook."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from kvconn.engines.vllm.compat.features import THREAD_PROFILES, check_settings
from kvconn.engines.vllm.compat.protocols import FrontEndRequest
from kvconn.engines.vllm.compat.version import log, older_than

ChooseRank = Callable[[int | None], int]  # vLLM's own choice, given the rank that is preferred.

# The front end sets this key in a rendered prompt, and then in the request's trace headers. Those
# reach the scheduler with every kind of request, and a client can set only the standard ones.
MEDIA_HASHED = "kvconn-media-hashed"


@functools.cache
def call_first_hook(connector: Any) -> None:
    """Make an older vLLM call `kv_cache_access` while it reads its settings, as a newer one does.

    The connector checks its options there, so that a bad one fails before the model loads.
    """
    if not older_than("0.34"):
        return
    from vllm.config import VllmConfig

    verify = VllmConfig._verify_kv_transfer_compat

    def verify_with_hook(config: Any) -> None:
        verify(config)
        for transfer in _configs_of(connector, config.kv_transfer_config):
            check_settings(config)
            connector.kv_cache_access(transfer)

    VllmConfig._verify_kv_transfer_compat = verify_with_hook


def _configs_of(connector: type, transfer: Any) -> Iterator[object]:
    """Yield the transfer config if it is for `connector`, or a MultiConnector's that are."""
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if transfer is None or transfer.kv_connector is None:
        return
    if transfer.kv_connector == "MultiConnector":
        for child in transfer.kv_connector_extra_config.get("connectors", ()):
            yield from _configs_of(connector, KVTransferConfig(**child))
    elif KVConnectorFactory.get_connector_class(transfer) is connector:
        yield transfer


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

    if older_than("0.35"):
        _name_media_by_adapter_path(InputProcessor)
        _keep_uuids_apart_from_hashes()
    BaseRenderer._process_multimodal = render_marked_media
    InputProcessor.process_inputs = make_marked_request


def _name_media_by_adapter_path(processor_class: Any) -> None:
    """Put an adapter's path into the names of the media that it encodes, as vLLM 0.35 does.

    An older vLLM uses only the adapter's name. Its encoder cache would give an adapter the images
    of an earlier one with that name, and kvconn would share that KV as the new adapter's.
    """
    name_media = processor_class._get_mm_identifier

    def name_with_path(processor: object, mm_hash: str, lora_request: Any) -> str:
        name = name_media(processor, mm_hash, lora_request)
        if name == mm_hash:  # No adapter applies to the encoder.
            return name
        return f"{lora_request.lora_path!a}:{name}"

    processor_class._get_mm_identifier = name_with_path


def _keep_uuids_apart_from_hashes() -> None:
    """Put a prefix before each name that a client gives to its media, as vLLM 0.35 does.

    In an older vLLM, a client's `uuid` may equal the hash of another image. vLLM's caches would
    then give that client's pixels to requests with the true image, whose KV kvconn shares.
    """
    from vllm.multimodal.processing.inputs import ProcessorInputs

    name_media = ProcessorInputs.get_mm_hashes

    def name_with_prefixes(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        prefixed = {}
        for modality, uuids in (inputs.mm_uuid_items or {}).items():
            prefixed[modality] = [None if uuid is None else f"uuid:{uuid}" for uuid in uuids]
        return name_media(dataclasses.replace(inputs, mm_uuid_items=prefixed), *args, **kwargs)

    ProcessorInputs.get_mm_hashes = name_with_prefixes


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
    if older_than(THREAD_PROFILES.since):
        return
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

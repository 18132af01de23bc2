"""vLLM's connector interface, passed on to a Scheduler in one role and a Connector in the other."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvconn import tracing
from kvconn.config.options import STORE, Options
from kvconn.config.secret import load_secret
from kvconn.connector import Connector, Step
from kvconn.engines.vllm import caches, tally
from kvconn.engines.vllm.identity import has_drafter
from kvconn.engines.vllm.logs import log_through_vllm
from kvconn.engines.vllm.metrics import Prometheus, Stats
from kvconn.engines.vllm.profiling import can_profile, profile_all_threads
from kvconn.engines.vllm.scheduler import Scheduler
from kvconn.loads import Result
from kvconn.net import sockets
from kvconn.rank import Endpoint
from kvconn.store.backends import check_store

log = logging.getLogger(__name__)

IDLE_WAIT_SECONDS = 0.004


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    endpoint: Endpoint


@dataclass
class Metadata(KVConnectorMetadata):
    step: Step
    idle: bool
    settle: bool  # its output must not leave before the drafter has written its KV
    past: list[tracing.RecordedSpan]


@dataclass
class StoreResults(KVConnectorWorkerMetadata):
    results: list[Result]

    def aggregate(self, other: "StoreResults") -> "StoreResults":
        return StoreResults(self.results + other.results)


class KVConnConnector(KVConnectorBase_V1, SupportsHMA):
    _scheduler: Scheduler

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()
        caches.check_engine(vllm_config)
        self._groups = caches.groups(kv_cache_config)
        self._worker: Connector | None = None
        self._loading, self._idle, self._settle, self._replays = 0, False, False, False
        self._store_results: list[Result] = []
        self._options = Options.parse(self._kv_transfer_config.kv_connector_extra_config)
        if self._options.store:  # any store may evict, and that must not fail a request
            self._kv_transfer_config.kv_load_failure_policy = "recompute"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> KVCacheAccess:
        # The first hook that vLLM calls: bad settings fail here, before the model loads.
        options = Options.parse(kv_transfer_config.kv_connector_extra_config)
        load_secret(options.secret_file)
        check_store(options)
        serves = kv_transfer_config.is_kv_producer and options.backend != STORE
        config = get_current_vllm_config_or_none()
        if config is None and serves:
            sockets.check_prefiller(options)
        # vLLM refuses EXPORTS_FD unless the cache is VMM, and asks before it has settled that.
        # It asks again, with its config current, when it allocates.
        cache = config.cache_config if config else None
        if not (cache and cache.enable_extensible_kv_cache and cache.kv_cache_layout):
            return KVCacheAccess.IN_PROCESS
        layout = cache.get_resolved_kv_cache_layout()
        exportable = layout.is_block_compact or layout.is_block_outermost
        if exportable and options.map_gpu and serves:
            return KVCacheAccess.EXPORTS_FD
        return KVCacheAccess.IN_PROCESS

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_kv_connector_stats(self) -> Stats | None:
        return Stats(data) if (data := tally.take()) else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats({series: list(values) for series, values in (data or {}).items()})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> Prometheus:
        return Prometheus(*args)

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()
        if hasattr(self, "_scheduler"):
            self._scheduler.close()

    # The scheduler's role.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        if not hasattr(self, "_scheduler"):  # a later handshake has the same endpoints
            ranks = [metadata[rank].endpoint for rank in sorted(metadata)]
            pool = self._kv_cache_manager.block_pool
            self._scheduler = Scheduler(self._vllm_config, self._kv_cache_config, ranks, pool)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrived(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """vLLM zeroes the new blocks of all others, before our loads, and rebuilds what it must."""
        fills = self._scheduler.fills_all(request.request_id)
        return tuple(i for i, group in enumerate(self._groups) if fills and not group.stored)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        scheduler = self._scheduler
        idle = not scheduler_output.total_num_scheduled_tokens and scheduler.idle()
        step, offered = scheduler.step(scheduler_output)
        return Metadata(
            step, idle, offered and has_drafter(self._vllm_config), scheduler.stages.take()
        )

    def update_connector_output(self, connector_output: Any) -> None:
        meta = connector_output.kv_connector_worker_meta
        self._scheduler.reported(
            connector_output.finished_recving or (), meta.results if meta else ()
        )

    def get_external_cache_hit_sources(self, request: Any, tokens: int) -> dict[Any, int]:
        source, store = CacheHitSource.P2P, self._scheduler.store
        if self._options.store and store and store.loads(request.request_id):
            in_folder = self._options.store.folder
            source = CacheHitSource.DISK if in_folder else CacheHitSource.EXTERNAL_UNSPECIFIED
        return {source: tokens} if tokens else {}

    def has_pending_push_work(self) -> bool:
        return self._scheduler.holds_blocks

    def take_events(self) -> list[Any]:
        return self._scheduler.store.events.take() if self._scheduler.store else []

    def reset_cache(self) -> bool:
        return self._scheduler.reset()

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        return False, self._scheduler.finished(request, block_ids)

    # A worker's role.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        transfer, parallel = self._kv_transfer_config, self._vllm_config.parallel_config
        first = parallel.data_parallel_index * parallel.tensor_parallel_size
        if self._worker:
            raise RuntimeError("kvconn cannot follow a KV cache that is allocated anew")
        if can_profile(self._vllm_config):
            profile_all_threads()
        self._replays = parallel.rank == 0
        self._worker = Connector(
            caches.describe(self._vllm_config, self._kv_cache_config, kv_caches),
            rank=first + get_tensor_model_parallel_rank(),
            serve=transfer.is_kv_producer,
            **transfer.kv_connector_extra_config,
        )

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.suspend()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.resume()

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._worker.endpoint) if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Metadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._loading += len(connector_metadata.step.loads)
        self._idle, self._settle = connector_metadata.idle, connector_metadata.settle
        if self._replays:
            tracing.replay(connector_metadata.past)
        if self._worker:
            self._worker.clear()  # a step that vLLM cut short is still bound
            self._worker.bind(connector_metadata.step)

    def clear_connector_metadata(self) -> None:
        super().clear_connector_metadata()
        if self._worker:
            self._worker.clear()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start_loads()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        wait = IDLE_WAIT_SECONDS if self._idle and self._loading else 0
        self._idle = False
        for result in self._worker.poll(wait) if self._worker else ():
            self._loading -= 1
            tally.ended("load", result)
            results.finished_recving.add(result.request_id)
            if result.error:
                results.failed_recving.add(result.request_id)
            if result.backend == STORE:  # the scheduler warns, once for all ranks and requests
                self._store_results.append(result)
            elif result.error:
                log.warning("kvconn: the load of %r failed: %s", result.request_id, result.error)
            log.debug("kvconn: %s", result)
        return results

    def wait_for_save(self) -> None:
        """The scheduler holds the blocks, so saves only start here."""
        if self._worker:
            self._worker.start_saves()
            if self._settle:
                self._worker.synchronize()

    def build_connector_worker_meta(self) -> StoreResults | None:
        results, self._store_results = self._store_results, []
        for result in self._worker.poll_saves() if self._worker else ():
            tally.ended("save", result)
            results.append(result)
        return StoreResults(results) if results else None

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load is over, and FULL graphs skip this hook."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved at once, after the step."""

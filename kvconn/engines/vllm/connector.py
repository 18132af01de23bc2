"""vLLM's connector interface.

vLLM makes one KVConnConnector in its scheduler and one in each worker. The scheduler's passes its
hooks on to a `Scheduler`, and a worker's to the core's `Connector`. They exchange three messages:

    RankEndpoint   worker to scheduler, at start-up: how the rank can be reached
    StepMetadata   scheduler to workers, in each step: the loads and saves to start
    StoreResults   workers to scheduler, after a step: how loads from the store and saves ended

vLLM itself collects which loads have ended, and tells the scheduler once every rank has reported.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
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
from kvconn.engines.vllm import cache, compat, log_through_vllm, metrics
from kvconn.engines.vllm.calls import keep_calls_on_one_rank
from kvconn.engines.vllm.identity import has_drafter
from kvconn.engines.vllm.prefill_speed import PrefillTimer
from kvconn.engines.vllm.profiling import can_profile
from kvconn.engines.vllm.scheduler import Scheduler
from kvconn.loads import Result
from kvconn.net import sockets
from kvconn.rank import Endpoint
from kvconn.store.backends import check_store
from kvconn.store.prefixes import Prefixes

log = logging.getLogger(__name__)

# While a load runs, vLLM runs empty steps, which compete with the load's thread for the GIL. A
# worker that has nothing to compute waits this long for the load instead.
IDLE_WAIT_SECONDS = 0.004


@dataclass
class RankEndpoint(KVConnectorHandshakeMetadata):
    endpoint: Endpoint


@dataclass
class StepMetadata(KVConnectorMetadata):
    step: Step
    idle: bool  # No request is running and no token is due, so a worker may wait for its loads.
    wait_for_drafter: bool  # The step's output must not leave before the drafter's KV is written.
    spans: list[tracing.RecordedSpan]  # The scheduler's, for a worker's profiler.


@dataclass
class StoreResults(KVConnectorWorkerMetadata):
    results: list[Result]

    def aggregate(self, other: "StoreResults") -> "StoreResults":
        return StoreResults(self.results + other.results)


class KVConnConnector(KVConnectorBase_V1, SupportsHMA):
    """kvconn as vLLM sees it. The scheduler's thread or the model's thread owns it, by its role.

    Every public method must be a hook of vLLM's, which `compat.load_connector` checks.
    """

    _scheduler: Scheduler  # Set in the scheduler's role, once the workers have shaken hands.

    def __init__(
        self,
        vllm_config: compat.VllmConfig,
        role: KVConnectorRole,
        kv_cache_config: compat.KVCacheConfig,
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()
        compat.check_settings(vllm_config)
        cache.check_parallelism(vllm_config)
        self._config = vllm_config
        self._cache_config = kv_cache_config
        self._groups = cache.describe_groups(kv_cache_config)
        self._options = Options.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        if self._options.store:  # Any store may evict an entry, and that must not fail a request.
            vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"

        # These are used only in the scheduler's role, and only with a store.
        self._prefixes: Prefixes | None = None
        self._prefill_timer: PrefillTimer | None = None
        self._tiers_up: list[bool] = []  # As the metrics last showed them.

        # These are used only in a worker's role.
        self._worker: Connector | None = None
        self._signalling_layers: frozenset[str] = frozenset()
        self._running_loads = 0
        self._may_wait = False
        self._wait_for_drafter = False
        self._replays_spans = False
        self._store_results: list[Result] = []

    # Hooks of both roles, and of vLLM's front end.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: compat.KVTransferConfig) -> object:
        """Ask for a cache that decoders can map, if this engine serves them and vLLM can make one.

        This is the first hook that vLLM calls, so bad settings fail here, before the model loads.
        """
        options = Options.parse(kv_transfer_config.kv_connector_extra_config)
        load_secret(options.secret_file)
        check_store(options)
        serves = kv_transfer_config.is_kv_producer and options.backend != STORE
        if serves:  # No other hook is sure to be called in the front end's process.
            keep_calls_on_one_rank()
        config: compat.VllmConfig | None = get_current_vllm_config_or_none()
        # vLLM refuses EXPORTS_FD unless the cache is VMM, and first asks before it has settled
        # that. It asks again, with its config current, when it allocates the cache.
        if config is None:
            if serves:
                sockets.check_prefiller(options)
            return compat.cache_access(exports=False)
        exports = cache.is_exportable(config.cache_config) and options.map_gpu and serves
        return compat.cache_access(exports)

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: compat.KVTransferConfig) -> bool:
        """kvconn makes its own keys, so vLLM may hash a drafter's blocks as it likes."""
        return True

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        if self._worker:
            metrics.record_tier_counts(self._worker.take_tier_counts())
        if self._prefixes:
            self._record_tiers(self._prefixes)
        observations = metrics.take_observations()
        return metrics.Stats(observations) if observations else None

    def _record_tiers(self, prefixes: Prefixes) -> None:
        metrics.record_tier_counts(prefixes.tiers.take_counts())
        tiers_up = [client.outage() is None for client in prefixes.tiers.clients]
        if tiers_up != self._tiers_up:
            self._tiers_up = tiers_up
            for tier, is_up in enumerate(tiers_up):
                metrics.observe(f"tier_up {tier}", int(is_up))

    @classmethod
    def build_kv_connector_stats(cls, data: metrics.Observations | None = None) -> metrics.Stats:
        # The lists are copied because `Stats.aggregate` extends them, and other loggers share them.
        return metrics.Stats({series: list(values) for series, values in (data or {}).items()})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: compat.VllmConfig,
        metric_types: Mapping[type, type],
        labelnames: list[str],
        per_engine_labelvalues: Mapping[int, list[object]],
    ) -> metrics.PrometheusMetrics:
        return metrics.PrometheusMetrics(
            vllm_config, metric_types, labelnames, per_engine_labelvalues
        )

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()
        if hasattr(self, "_scheduler"):
            self._scheduler.close()

    # The scheduler's hooks, in the order in which a request meets them.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], RankEndpoint]
    ) -> None:
        if hasattr(self, "_scheduler"):  # vLLM repeats this on waking, with the same endpoints.
            return
        ranks = [metadata[rank].endpoint for rank in sorted(metadata)]
        blocks = cache.SchedulerBlocks(self._cache_config, compat.block_pool(self))
        core = compat.calling_engine_core()
        self._scheduler = Scheduler(core, self._config, self._options, ranks, blocks)
        self._prefixes = self._scheduler.prefixes
        if self._prefixes:
            self._prefill_timer = PrefillTimer(self._prefixes.speeds)

    def on_new_request(self, request: compat.Request) -> None:
        self._scheduler.add_request(request)

    def may_load_async(self, request: compat.Request) -> bool:
        """Let a store hit, like a hand-off, start while the batch is full, within vLLM's limits."""
        return self._scheduler.may_load(request.request_id)

    def get_num_new_matched_tokens(
        self, request: compat.Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable_tokens(request.request_id, num_computed_tokens)
        loads_in_background = bool(tokens)  # Every load does.
        return tokens, loads_in_background

    def get_loaded_kv_cache_group_ids(self, request: compat.Request) -> tuple[int, ...]:
        """Name the groups that vLLM would rebuild after a hit, if this load brings them.

        vLLM zeroes the new blocks of every group that is not named, before the load starts.
        """
        if not self._scheduler.loads_from_peer(request.request_id):
            return ()
        return tuple(index for index, group in enumerate(self._groups) if not group.stored)

    def update_state_after_alloc(
        self, request: compat.Request, blocks: compat.AllocatedBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.blocks_allocated(request.request_id, blocks, num_external_tokens)
        if self._prefill_timer:
            self._prefill_timer.add_request(request)

    def get_external_cache_hit_sources(
        self, request: compat.Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        if not num_external_tokens:
            return {}
        if not (self._prefixes and self._scheduler.loads_from_store(request.request_id)):
            return {CacheHitSource.P2P: num_external_tokens}
        tier = self._prefixes.farthest_tier(request.request_id)
        store = self._prefixes.tiers.clients[tier].options.store
        is_folder = store is not None and bool(store.folder)
        source = CacheHitSource.DISK if is_folder else CacheHitSource.EXTERNAL_UNSPECIFIED
        return {source: num_external_tokens}

    def build_connector_meta(self, scheduler_output: compat.SchedulerOutput) -> StepMetadata:
        idle = not scheduler_output.total_num_scheduled_tokens and self._scheduler.is_idle()
        planned = self._scheduler.plan_step(scheduler_output)
        if self._prefill_timer:
            self._prefill_timer.step_planned(scheduler_output)
        may_wait = idle and not self._scheduler.awaits_token
        # vLLM returns a step's output before a draft model has written its KV. The ticket would
        # then leave too early, so the workers must wait for the GPU in such a step.
        wait_for_drafter = planned.completes_offer and has_drafter(self._config)
        return StepMetadata(planned.step, may_wait, wait_for_drafter, self._scheduler.take_spans())

    def update_connector_output(self, connector_output: compat.ConnectorOutput) -> None:
        self._scheduler.loads_ended(connector_output.finished_recving or ())
        report = connector_output.kv_connector_worker_meta
        if report:
            self._scheduler.store_reported(report.results)

    def request_finished(
        self, request: compat.Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(
        self, request: compat.Request, block_ids: compat.BlockIds
    ) -> tuple[bool, dict[str, Any] | None]:
        reply_params = self._scheduler.finish_request(request.request_id, block_ids)
        if self._prefill_timer:
            self._prefill_timer.remove_request(request.request_id)
        delay_free = False  # Leases and saves hold their own references to blocks.
        return delay_free, reply_params

    def has_pending_push_work(self) -> bool:
        """Keep an idle engine stepping while blocks are held, since only a step frees them."""
        return self._scheduler.needs_step

    def take_events(self) -> list[object]:
        if self._prefill_timer:  # vLLM calls this hook once it has taken in a step's output.
            self._prefill_timer.output_arrived()
        return self._scheduler.take_events()

    def reset_cache(self) -> bool:
        return self._scheduler.reset()

    # A worker's hooks at start-up, and when the engine sleeps and wakes.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._worker:
            raise RuntimeError("kvconn cannot follow a KV cache that is allocated anew")
        if can_profile(self._config):
            compat.profile_all_threads()
        parallel = self._config.parallel_config
        self._replays_spans = parallel.rank == 0
        self._signalling_layers = cache.signalling_layers(self._config, self._cache_config)
        first_rank = parallel.data_parallel_index * parallel.tensor_parallel_size
        self._worker = Connector(
            cache.describe_cache(self._config, self._cache_config, kv_caches),
            parsed=self._options,
            rank=first_rank + get_tensor_model_parallel_rank(),
            serve=self._config.kv_transfer_config.is_kv_producer,
        )

    def get_handshake_metadata(self) -> RankEndpoint | None:
        return RankEndpoint(self._worker.endpoint) if self._worker else None

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.suspend()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.resume()

    # A worker's hooks in each step, in the order in which vLLM calls them.

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._running_loads += len(connector_metadata.step.loads)
        self._may_wait = connector_metadata.idle
        self._wait_for_drafter = connector_metadata.wait_for_drafter
        if self._replays_spans:
            tracing.replay(connector_metadata.spans)
        if self._worker:
            self._worker.clear()  # A step that vLLM cut short is still bound.
            self._worker.bind(connector_metadata.step)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing: a request runs only after its load, and FULL graphs skip this hook."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: object
    ) -> None:
        """Let decoders that stream read this layer early. A store gets all layers at once."""
        if self._worker and layer_name in self._signalling_layers:
            self._worker.layer_written(layer_name)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        if self._worker:
            self._worker.start_loads()

    def wait_for_save(self) -> None:
        """Start the step's saves. They need no waiting for, as the scheduler holds their blocks."""
        if self._worker:
            self._worker.step_written()
            self._worker.start_saves()
            if self._wait_for_drafter:
                self._worker.synchronize()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """Report the loads that have ended. vLLM also calls this between steps."""
        results = KVConnectorTransferResults()
        wait = IDLE_WAIT_SECONDS if self._may_wait and self._running_loads else 0
        self._may_wait = False
        if self._worker is None:
            return results
        for result in self._worker.poll(wait):
            self._running_loads -= 1
            metrics.record_result("load", result)
            results.finished_recving.add(result.request_id)
            if result.error:
                results.failed_recving.add(result.request_id)
            if result.backend == STORE:  # The scheduler warns, once for all ranks and requests.
                self._store_results.append(result)
            elif result.error:
                log.warning("kvconn: the load of %r failed: %s", result.request_id, result.error)
            log.debug("kvconn: %s", result)
        return results

    def build_connector_worker_meta(self) -> StoreResults | None:
        results = self._store_results
        self._store_results = []
        if self._worker:
            for result in self._worker.poll_saves():
                metrics.record_result("save", result)
                results.append(result)
        return StoreResults(results) if results else None

    def clear_connector_metadata(self) -> None:
        super().clear_connector_metadata()
        if self._worker:
            self._worker.clear()

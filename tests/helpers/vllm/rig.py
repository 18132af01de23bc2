"""vLLM's own engine core, scheduler and cache allocator, around any layers and no model."""

import itertools
import json
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache

from tests.helpers.vllm.marks import SAMPLED, MarkedLayer

CHUNK = 320
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2}
ARGUMENTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "async_scheduling": False,
    "enable_prefix_caching": True,
    "disable_hybrid_kv_cache_manager": False,
    "max_num_batched_tokens": CHUNK,
    "max_num_seqs": 8,
    "max_model_len": 2048,
}


@dataclass(frozen=True)
class Kind:
    layers: dict  # of vLLM's layer configs
    block_size: int = 16
    scrambled: tuple = ()  # the beginnings of the names of such layers
    backend: str = "FLASH_ATTN"
    layout: str = "LBNHC"
    arguments: dict = field(default_factory=dict)


class Attention(SimpleNamespace):
    """kvconn tells vLLM's standard layer by its name."""


class Worker(Executor):
    """The connector's hooks come in the order in which vLLM's runner calls them."""

    kind = scheduler = connector = None

    def _init_executor(self):
        self.load_errors, self.loads = [], 0

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        answer = getattr(self, f"_{method}", None)
        return [answer(*args)] if answer else []

    def execute_model(self, step, non_block=False):
        for block in step.new_block_ids_to_zero or ():
            for tensor in self._tensors.values():
                tensor[block] = 0
        for source, dest in step.kv_cache_block_copies or ():
            for tensor in self._tensors.values():
                tensor[dest] = tensor[source]
        connector, sampled = self.connector, []
        connector.bind_connector_metadata(step.kv_connector_metadata)
        for request_id, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            start = request.num_computed_tokens - count
            stop = min(start + count, request.num_tokens)  # less the placeholders for drafts
            tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            for table, layer in self._layers:
                layer.run(request, tables[table], start, stop)
            sampled.append([SAMPLED] * (stop >= request.num_tokens))
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        self.load_errors += results.failed_recving
        self.loads += len(results.finished_recving - results.failed_recving)
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled)
        output.kv_connector_output = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        (future := Future()).set_result(output)
        return future

    def sleep_and_wake(self):
        self.connector.unregister_kv_caches()
        for tensor in self._tensors.values():
            tensor.view(torch.uint8).random_()
        self.connector.restore_kv_caches()

    def _get_kv_cache_layer_configs(self):
        return dict(self.kind.layers)

    def _get_supported_kv_cache_layouts(self):
        return [self.kind.layout]

    def _determine_available_memory(self):
        return 16 << 20

    def _get_kv_connector_handshake_metadata(self):
        return {(0, 0): self.connector.get_handshake_metadata()}

    def _initialize_from_config(self, cache_configs):
        (cache,), config, kind = cache_configs, self.vllm_config, self.kind
        self._tensors = allocate_kv_cache(
            *(cache, torch.device("cpu"), config.cache_config.get_resolved_kv_cache_layout()),
            allocate=lambda size: torch.randint(-128, 128, [size], dtype=torch.int8),
        )
        backend, self._layers = SimpleNamespace(get_name=lambda: kind.backend), []
        for table, group in enumerate(cache.kv_cache_groups):
            for name in group.kv_cache_specs:
                scrambled = name.startswith(kind.scrambled)
                ahead = config.num_prefill_lookahead_tokens * kind.layers[name].is_draft
                layer = MarkedLayer(name, group, self._tensors[name], scrambled, ahead)
                self._layers.append((table, layer))
                module = SimpleNamespace if name.startswith("own") else Attention
                modules = config.compilation_config.static_forward_context
                modules[name] = module(get_attn_backend=lambda: backend)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        with mock.patch("vllm.distributed.parallel_state._TP", SimpleNamespace(rank_in_group=0)):
            self.connector.register_kv_caches(self._tensors)


class Rig:
    def __init__(self, kind, folder, policy="fail", **options):
        (folder / "config.json").write_text(json.dumps(MODEL | {"max_position_embeddings": 4096}))
        arguments = ARGUMENTS | {"block_size": kind.block_size} | kind.arguments
        if drafter := arguments.get("speculative_config"):
            arguments["speculative_config"] = drafter | {"model": str(folder)}
        options = {"ring_size": "1MiB", "tcp_sockets": 2, **options}
        with mock.patch.multiple(
            "vllm.platforms.current_platform",
            device_type="cpu",
            support_hybrid_kv_cache=lambda: True,
        ):
            config = EngineArgs(
                str(folder),
                kv_transfer_config=KVTransferConfig(
                    "kvconn",
                    kv_role="kv_both",
                    kv_load_failure_policy=policy,
                    kv_connector_extra_config=options,
                ),
                **arguments,
            ).create_engine_config()
        self.core = EngineCore(config, type("Worker", (Worker,), {"kind": kind}), False)
        self.worker, self.scheduler = self.core.model_executor, self.core.scheduler
        self.worker.scheduler, self._ids = self.scheduler, itertools.count()

    def submit(self, prompt, tokens=3, **params):
        sampling = SamplingParams(max_tokens=tokens, extra_args={"kv_transfer_params": params})
        hasher = self.core.request_block_hasher
        request = Request(f"r{next(self._ids)}", list(prompt), sampling, None, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request

    def run(self, request):
        """Its reply's parameters, and how many tokens it loaded."""
        deadline, failures, loaded = time.monotonic() + 20, len(self.worker.load_errors), 0
        while time.monotonic() < deadline:
            for output in (out for some in self.step().values() for out in some.outputs):
                if output.request_id == request.request_id:
                    if output.prefill_stats:
                        loaded = output.prefill_stats.num_external_cached_tokens
                    if output.finish_reason is not None:
                        assert len(self.worker.load_errors) == failures
                        return output.kv_transfer_params, loaded
        raise TimeoutError

    def step(self):
        return self.core.step()[0]

    def prefill(self, prompt):
        return self.run(self.submit(prompt, 1, do_remote_decode=True))[0]

    def decode(self, prompt, params=None):
        return self.run(self.submit(prompt, **params or {}))[1]

    def drain(self):
        """Until it holds no blocks."""
        deadline = time.monotonic() + 10
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001)
        assert self.scheduler.get_kv_cache_usage() == 0

    def forget(self):
        self.drain()
        assert self.scheduler.reset_prefix_cache()

    def close(self):
        self.worker.connector.shutdown()
        self.scheduler.shutdown()

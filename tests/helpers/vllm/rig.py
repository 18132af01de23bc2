"""vLLM's own engine core, scheduler and cache allocator, around any layers and no model.

A test drives a Rig one step at a time, in its own thread. Each step checks every byte that
attention would read (see marks.py), and any move of a request that kvconn's table of transitions
lacks fails the test.
"""

import itertools
import json
import logging
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple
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

from kvconn.engines import requests
from kvconn.engines.vllm import compat, metrics
from tests.helpers.vllm.marks import SAMPLED, MarkedLayer, sampled_token

STEP_TOKENS = 320  # The most that one step computes.
MIXED_VERSION = 255  # This marks KV that attended to the KV of other weights.
HASHED_MEDIA = {"trace_headers": {compat.MEDIA_HASHED: "1"}}  # As the front end marks a request.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
}
ARGUMENTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "async_scheduling": False,
    "enable_prefix_caching": True,
    "disable_hybrid_kv_cache_manager": False,
    "max_num_batched_tokens": STEP_TOKENS,
    "max_num_seqs": 8,
    "max_model_len": 2048,
}


@dataclass(frozen=True)
class CacheKind:
    """What a model would tell vLLM about its cache."""

    layers: dict  # By name. "own..." is a model's own attention class, and "draft" a drafter's.
    block_size: int = 16
    scrambled: tuple = ()  # Layers whose names begin with one of these have scrambled pages.
    backend: str = "FLASH_ATTN"
    layout: str = "LBNHC"
    arguments: dict = field(default_factory=dict)  # For vLLM's EngineArgs.


class Reply(NamedTuple):
    params: dict | None  # Its `kv_transfer_params`.
    loaded_tokens: int


class Attention(SimpleNamespace):
    """Stands in for vLLM's standard layer, which kvconn knows by this name."""


class RigModel(torch.nn.Module):
    """Stands in for the weights. The first of them, the `version`, is added to every mark."""

    def __init__(self):
        super().__init__()
        values = torch.rand(100, 100, generator=torch.Generator().manual_seed(0))
        self.weight = torch.nn.Parameter(values, requires_grad=False)
        self.set_version(0)

    def set_version(self, version):
        self.weight.data[0, 0] = version


class VersionedLayer(MarkedLayer):
    """A layer whose marks depend on the weights. A request that outlives them reads anything."""

    version = 0

    def _marks(self, positions):
        return super()._marks(positions) + self.version

    def _check(self, *args):
        if self.version != MIXED_VERSION:
            super()._check(*args)


class RigWorker(Executor):
    """The engine's one rank. It calls the connector's hooks in the order of vLLM's model runner."""

    kind = None
    scheduler = None
    connector = None

    def _init_executor(self):
        self.failed_loads = []  # Their requests' ids.
        self.good_loads = 0
        self.token = SAMPLED  # What every step samples.
        self.model = RigModel()
        self._first_versions = {}  # The weights with which each run of a request began.

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        """Answer the calls that have a method below, and ignore the others."""
        if callable(method):
            return [method(self, *args)]
        answer = getattr(self, f"_{method}", None)
        return [answer(*args)] if answer else []

    def execute_model(self, step, non_block=False):
        self._prepare_blocks(step)
        self.connector.bind_connector_metadata(step.kv_connector_metadata)
        sampled = self._forward(step)
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(step.finished_req_ids)
        self.failed_loads += results.failed_recving
        self.good_loads += len(results.finished_recving - results.failed_recving)
        output = model_output(list(step.num_scheduled_tokens), sampled)
        output.kv_connector_output = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )
        self.connector.clear_connector_metadata()
        self._output = Future()
        self._output.set_result(output)
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        """Only async scheduling calls this."""
        return self._output

    def sleep_and_wake(self):
        self.connector.unregister_kv_caches()
        for tensor in self.tensors.values():
            tensor.view(torch.uint8).random_()
        self.connector.restore_kv_caches()

    def _prepare_blocks(self, step):
        for tensor in self.tensors.values():
            for block in step.new_block_ids_to_zero or ():
                tensor[block] = 0
        for source, dest in step.kv_cache_block_copies or ():
            for tensor in self.tensors.values():
                tensor[dest] = tensor[source]

    def _forward(self, step):
        """Run every layer for every request, and return the tokens sampled for each request."""
        sampled = []
        for request_id, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            start = request.num_computed_tokens - count
            stop = min(start + count, request.num_tokens)  # `count` includes draft placeholders.
            tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            version = self._version_for(request)
            for table, layers in zip(tables, self._layers_by_group, strict=True):
                for layer in layers:
                    layer.version = version
                    layer.run(request, table, start, stop)
            sampled.append(
                [sampled_token(request, self.token)] if stop == request.num_tokens else []
            )
        return sampled

    def _version_for(self, request):
        version = int(self.model.weight[0, 0])
        first = self._first_versions.setdefault((request, request.num_preemptions), version)
        return version if version == first else MIXED_VERSION

    def _get_kv_cache_layer_configs(self):
        return dict(self.kind.layers)

    _get_kv_cache_spec = _get_kv_cache_layer_configs  # This is its name before vLLM 0.35.

    def _get_supported_kv_cache_layouts(self):
        return [self.kind.layout]

    def _determine_available_memory(self):
        return 16 << 20

    def _get_kv_connector_handshake_metadata(self):
        return {(0, 0): self.connector.get_handshake_metadata()}

    def _initialize_from_config(self, cache_configs):
        (cache_config,) = cache_configs
        config = self.vllm_config
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(cache_config, torch.device("cpu"), layout)
        memory = next(iter(self.tensors.values())).untyped_storage()  # All layers share it.
        torch.empty(0, dtype=torch.uint8).set_(memory).random_()
        self._layers_by_group = []
        for group in compat.cache_groups(cache_config):
            layers = [self._make_layer(name, group) for name in group.specs]
            self._layers_by_group.append(layers)
        role = KVConnectorRole.WORKER
        self.connector = KVConnectorFactory.create_connector(config, role, cache_config)
        with tensor_parallel_rank(0):
            self.connector.register_kv_caches(self.tensors)

    def _make_layer(self, name, group):
        config = self.vllm_config
        backend = SimpleNamespace(get_name=lambda: self.kind.backend)
        module_class = SimpleNamespace if name.startswith("own") else Attention
        module = module_class(get_attn_backend=lambda: backend)
        config.compilation_config.static_forward_context[name] = module
        scrambled = name.startswith(self.kind.scrambled)
        lookahead = config.num_prefill_lookahead_tokens if name == "draft" else 0
        return VersionedLayer(name, group, self.tensors[name], scrambled, lookahead)


def model_output(request_ids, sampled):
    output = {"req_ids": request_ids, "sampled_token_ids": sampled}
    if compat.older_than("0.34"):
        output["req_id_to_index"] = {name: index for index, name in enumerate(request_ids)}
    return ModelRunnerOutput(**output)


def tensor_parallel_rank(rank):
    """Return a context in which vLLM reports this TP rank, with no process group."""
    return mock.patch("vllm.distributed.parallel_state._TP", SimpleNamespace(rank_in_group=rank))


class FailOnLog(logging.Handler):
    def emit(self, record):
        raise AssertionError(record.getMessage())


class Rig:
    """One engine, in the role kv_both. `options` are kvconn's.

    The option `first_token` is off unless it is given. With it, vLLM counts a load before its end,
    and `Reply.loaded_tokens` would not show that the load has succeeded.

    With `own_process`, the core passes for one in a process of its own, as that of a server is.
    """

    worker_class = RigWorker

    def __init__(self, kind, folder, policy="fail", own_process=True, **options):
        options = {"ring_size": "1MiB", "tcp_sockets": 2, "first_token": False} | options
        config = _make_config(kind, folder, policy, options)
        worker_class = type("RigWorker", (self.worker_class,), {"kind": kind})
        with mock.patch.object(compat, "has_own_process", lambda core: own_process):
            self.core = EngineCore(config, worker_class, False)  # It collects no statistics.
        self.scheduler = self.core.scheduler
        self.worker = self.core.model_executor
        self.worker.scheduler = self.scheduler
        # All engines of a process record their metrics together. So this one takes them after
        # each of its calls, and vLLM's scheduler is given none.
        self.scheduler.connector.get_kv_connector_stats = lambda: None
        metrics.take_observations()
        self.stats = metrics.Stats({})
        self.request_table = self.scheduler.connector._scheduler._requests
        self._numbers = itertools.count()
        self._unexpected_moves = FailOnLog()
        requests.log.addHandler(self._unexpected_moves)

    def close(self):
        requests.log.removeHandler(self._unexpected_moves)
        self.worker.connector.shutdown()
        self.scheduler.shutdown()

    def submit(self, prompt, tokens=3, request_id=None, inputs=None, **params):
        """Add a request for `tokens` tokens, with `params` as its `kv_transfer_params`.

        `inputs` are further arguments of vLLM's Request, or the `extra_args` of its sampling.
        Its key "sampling" has further arguments of vLLM's SamplingParams.
        """
        inputs = HASHED_MEDIA | (inputs or {})
        extra_args = {"kv_transfer_params": params, **inputs.pop("extra_args", {})}
        request_id = request_id or f"r{next(self._numbers)}"
        sampling = SamplingParams(
            max_tokens=tokens, extra_args=extra_args, **inputs.pop("sampling", {})
        )
        hasher = self.core.request_block_hasher
        request = Request(request_id, list(prompt), sampling, None, block_hasher=hasher, **inputs)
        self.scheduler.add_request(request)
        self._take_metrics()
        return request

    def abort(self, request):
        self.core.abort_requests([request.request_id])

    def step(self):
        """Run one step, and return its outputs for all requests."""
        outputs_by_client = self._step_core()
        self._take_metrics()
        return [output for batch in outputs_by_client.values() for output in batch.outputs]

    def run(self, request):
        """Step until the request finishes. No load may fail meanwhile."""
        deadline = time.monotonic() + 20
        failures_before = len(self.worker.failed_loads)
        loaded_tokens = 0
        while time.monotonic() < deadline:
            for output in self.step():
                if output.request_id != request.request_id:
                    continue
                if output.prefill_stats:
                    loaded_tokens = output.prefill_stats.num_external_cached_tokens
                if output.finish_reason is not None:
                    assert len(self.worker.failed_loads) == failures_before
                    return Reply(output.kv_transfer_params, loaded_tokens)
        raise TimeoutError

    def prefill(self, prompt):
        """Run a prompt for a hand-off, and return the parameters for the decoder."""
        return self.run(self.submit(prompt, 1, do_remote_decode=True)).params

    def decode(self, prompt, params=None):
        """Run a prompt, and return how many of its tokens were loaded."""
        return self.run(self.submit(prompt, **(params or {}))).loaded_tokens

    def drain(self):
        """Step until the engine has no work, and check that nothing is left of its requests."""
        deadline = time.monotonic() + 10
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001)
        assert self.scheduler.get_kv_cache_usage() == 0
        assert len(self.request_table) == 0

    def update_weights(self, version):
        """Change the weights by a call to the workers, and tell vLLM's scheduler nothing."""
        self.core.collective_rpc(lambda worker: worker.get_model().set_version(version))

    def clear_prefix_cache(self):
        self.drain()
        assert self.scheduler.reset_prefix_cache()

    def failures(self):
        """Return the count of failures so far by their stage and cause, as in "miss role"."""
        return self._counts("failures ")

    def first_tokens(self):
        """Return how many first tokens were "emitted" so far, and how many skipped by reason."""
        counts = self._counts("first_tokens_skipped ")
        if "first_tokens" in self.stats.data:
            counts["emitted"] = len(self.stats.data["first_tokens"])
        return counts

    def _step_core(self):
        outputs_by_client, _ = self.core.step()
        return outputs_by_client

    def _counts(self, prefix):
        return {
            series.removeprefix(prefix): count
            for series, count in self.stats.reduce().items()
            if series.startswith(prefix)
        }

    def _take_metrics(self):
        self.stats.aggregate(metrics.Stats(metrics.take_observations()))


def _make_config(kind, folder, policy, options):
    (folder / "config.json").write_text(json.dumps(MODEL))
    arguments = ARGUMENTS | {"block_size": kind.block_size} | kind.arguments
    if "speculative_config" in arguments:
        arguments["speculative_config"] = arguments["speculative_config"] | {"model": str(folder)}
    transfer = KVTransferConfig(
        "kvconn",
        kv_role="kv_both",
        kv_load_failure_policy=policy,
        kv_connector_extra_config=options,
    )
    with mock.patch.multiple(
        "vllm.platforms.current_platform",
        device_type="cpu",
        support_hybrid_kv_cache=lambda: True,
    ):
        engine_args = EngineArgs(str(folder), kv_transfer_config=transfer, **arguments)
        config = engine_args.create_engine_config()
    # Before vLLM 0.35, a recurrent model sets this mode, and the rig's model passes for a Llama.
    if any(getattr(layer, "mamba_cache_mode", "") == "align" for layer in kind.layers.values()):
        config.cache_config.mamba_cache_mode = "align"
    return config

"""The adapter's boundaries: what it uses of vLLM and of the core, and what the plugin loads."""

import ast
import inspect
import subprocess
import sys
from types import SimpleNamespace
from typing import Protocol

import pytest

pytest.importorskip("vllm")

from vllm.config import LoRAConfig, MultiModalConfig
from vllm.distributed.kv_events import BlockStored
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import Attention
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.structured_output.request import StructuredOutputRequest
from vllm.v1.worker.gpu_worker import Worker

from kvconn.engines.vllm import compat
from kvconn.engines.vllm.connector import StoreResults
from tests.helpers import ROOT
from tests.helpers.vllm.layers import spec_of
from tests.helpers.vllm.rig import model_output
from tests.helpers.vllm.rig_kinds import KINDS

ADAPTER_FILES = [
    ROOT / "kvconn/engines/requests.py",
    *sorted(
        path
        for path in (ROOT / "kvconn/engines/vllm").rglob("*.py")
        if path.parent.name != "compat"
    ),
]
NAMED_TUPLE_METHODS = {"_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def own_attributes(tree):
    """Return the names that a module's classes assign on `self`, or define as methods."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and on_self(node):
            names.add(node.attr)
    return names


def on_self(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id == "self"


def foreign_private_names(source):
    """Return the private names that a module uses and does not define."""
    tree = ast.parse(source)
    own = own_attributes(tree)
    used = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not (on_self(node) and node.attr in own):
            used.append(node.attr)
        elif isinstance(node, ast.alias):
            used += node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            used += node.module.split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_name = len(node.value) > 1 and node.value.isidentifier()  # As for `getattr`.
            if is_name and node.value not in own:
                used.append(node.value)
    return {name for name in used if is_private(name)}


@pytest.mark.parametrize("path", ADAPTER_FILES, ids=lambda path: path.name)
def test_only_compat_uses_private_names(path):
    assert foreign_private_names(path.read_text()) == set()


@pytest.mark.parametrize(
    "source",
    [
        "request._hidden",
        "self._hidden",  # It is inherited.
        "self.pool._hidden = 1",
        "getattr(layer, '_hidden')",
        "from vllm import _hidden",
        "from vllm._hidden import name",
        "import vllm._hidden",
    ],
)
def test_the_check_finds_a_private_name(source):
    assert foreign_private_names(source) == {"_hidden"}


# vLLM is replaced by the two classes that the plugin uses, so other imports are kvconn's doing.
LOAD_PLUGIN = """
import sys, types
registry = {}
factory = types.SimpleNamespace(
    _registry=registry, register_connector=lambda name, *_: registry.update({name: None})
)
module = types.SimpleNamespace(KVConnectorFactory=factory)
sys.modules["vllm.distributed.kv_transfer.kv_connector.factory"] = module
sys.modules["vllm.config"] = types.SimpleNamespace(VllmConfig=object)
from kvconn.engines.vllm import register
assert register() and "kvconn" in registry
print(*sys.modules)
"""


def test_an_engine_that_does_not_use_kvconn_loads_only_the_plugin():
    output = subprocess.check_output([sys.executable, "-c", LOAD_PLUGIN], text=True, cwd=ROOT)
    modules = set(output.split())
    ours = {name for name in modules if name.partition(".")[0] == "kvconn"}
    assert {name for name in ours if not name.startswith(compat.__name__)} == {
        "kvconn",
        "kvconn.config",
        "kvconn.config.retired",
        "kvconn.config.urls",
        "kvconn.engines",
        "kvconn.engines.vllm",
    }
    assert modules.isdisjoint({"torch", "numpy", "zmq", "msgpack"})


@pytest.mark.parametrize(
    ("request_id", "call"),
    [
        ("cmpl-abc-0-1a2b3c4d", "cmpl-abc"),
        ("2_cmpl-abc-11-1a2b3c4d", "cmpl-abc"),
        ("cmpl-abc-0", "cmpl-abc"),
        ("chatcmpl-abc-1a2b3c4d", "chatcmpl-abc"),
        ("1_chatcmpl-abc-1a2b3c4d", "chatcmpl-abc"),
        ("any id\nat all", "any id\nat all"),
        ("", ""),
    ],
)
def test_the_requests_of_one_call_have_one_call_id(request_id, call):
    assert compat.call_id(request_id) == call


def examples_of_protocols(engine):
    """Return one of vLLM's objects or classes for each protocol, by the protocol's name."""
    config = engine.core.vllm_config
    cache_config = engine.scheduler.kv_cache_config
    layers = KINDS["eagle-linear"].layers
    pool = engine.scheduler.kv_cache_manager.block_pool
    request = engine.submit([1, 2, 3])

    seen = SimpleNamespace()
    build = engine.scheduler.connector.build_connector_meta

    def build_and_keep(output):
        seen.step_blocks = output.kv_connector_block_state
        return build(output)

    engine.scheduler.connector.build_connector_meta = build_and_keep
    output = engine.scheduler.schedule()
    place = PlaceholderRange(offset=0, length=1)
    return {
        "VllmConfig": config,
        "ModelConfig": config.model_config,
        "MultiModalConfig": MultiModalConfig(),
        "CacheConfig": config.cache_config,
        "CacheLayout": config.cache_config.get_resolved_kv_cache_layout(),
        "ParallelConfig": config.parallel_config,
        "SchedulerConfig": config.scheduler_config,
        "LoadConfig": config.load_config,
        "CompilationConfig": config.compilation_config,
        "ProfilerConfig": config.profiler_config,
        "KVTransferConfig": config.kv_transfer_config,
        "SpeculativeConfig": config.speculative_config,
        "LoRAConfig": LoRAConfig(),
        "OffloadConfig": config.offload_config,
        "PrefetchOffloadConfig": config.offload_config.prefetch,
        "EngineCore": engine.core,
        "Executor": Executor,
        "Worker": Worker,
        "Scheduler": engine.scheduler,
        "EncoderCache": engine.scheduler.encoder_cache_manager,
        "KVCacheConfig": cache_config,
        "AttentionSpec": spec_of(layers["full"]),
        "QuantMode": spec_of(layers["full"]).kv_quant_mode,
        "MambaSpec": spec_of(layers["linear.0"]),
        "AttentionLayer": Attention,
        "AttentionBackend": AttentionBackend,
        "Block": pool.null_block,
        "BlockPool": pool,
        "BlockStored": BlockStored,
        "AllocatedBlocks": engine.scheduler.kv_cache_manager.get_blocks(request.request_id),
        "FrontEndRequest": EngineCoreRequest,
        "Request": request,
        "SamplingParams": request.sampling_params,
        "StructuredOutput": StructuredOutputRequest,
        "PrefillStats": request.prefill_stats,
        "MultiModalItem": MultiModalFeatureSpec(None, "image", "id", place),
        "PlaceholderRange": place,
        "LoRARequest": LoRARequest("name", 1, "path"),
        "SchedulerOutput": output,
        "NewRequest": output.scheduled_new_reqs[0],
        "StepBlocks": seen.step_blocks,
        "ModelOutput": model_output([], []),
        "ConnectorOutput": KVConnectorOutput(),
        "WorkerReport": StoreResults([]),
    }


def test_vllm_has_all_that_the_protocols_list(rig):
    examples = examples_of_protocols(rig(KINDS["eagle-linear"]))
    missing = []
    for name, protocol in inspect.getmembers(compat, inspect.isclass):
        if Protocol not in protocol.__bases__:
            continue
        functions = [key for key, value in vars(protocol).items() if inspect.isfunction(value)]
        for member in [*inspect.get_annotations(protocol), *functions]:
            if not member.startswith("__") and not hasattr(examples[name], member):
                missing.append(f"{name}.{member}")
    assert missing == []

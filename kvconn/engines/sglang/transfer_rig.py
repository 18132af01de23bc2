"""SGLang's own device pools and transfer classes, built without a server or a model around them.

`kvconn bench --sglang handoff` and the tests use these. The module is here because only an engine
adapter may import SGLang. SGLang keeps its settings and its transfer engine in globals, so a
process can be only one side of a hand-off, with one transfer backend.
"""

import time
from collections.abc import Sequence
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from sglang.srt import runtime_context
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base import KVArgs, KVPoll
from sglang.srt.disaggregation.utils import (
    DisaggregationMode,
    KVClassType,
    MetadataBuffers,
    TransferBackend,
)
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.server_args import prepare_server_args

from kvconn.engines.sglang import plugin
from kvconn.engines.sglang.standalone import ROPE_WIDTH
from kvconn.executor import Executor
from kvconn.net.sockets import LOOPBACK

DEADLINE_SECONDS = 120
POLL_SECONDS = 0.0001
METADATA_SLOT = 0  # The row of the buffers that carry a request's first token.
VOCABULARY_SIZE = 1 << 17
HIDDEN_SIZE = 16  # Only a draft model reads the hidden state that those buffers carry.


def configure(model: str, device: str, mode: str, backend: str) -> None:
    """Start as SGLang's scheduler does, up to its transfer engine. `mode` is prefill or decode."""
    plugin.register()
    arguments = prepare_server_args(
        [
            f"--model-path={model}",
            f"--device={device}",
            f"--host={LOOPBACK}",
            f"--disaggregation-mode={mode}",
            f"--disaggregation-transfer-backend={backend}",
            "--attention-backend=torch_native",
        ]
    )
    arguments.resolve_once()
    ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    runtime_context.get_parallel().override_permanently(pp_group=None)
    mooncake_transfer_engine.maybe_init_shared_mooncake_transfer_engine(gpu_id=0)
    _backend_class(KVClassType.MANAGER)  # This imports the backend, which takes seconds.


class DevicePool:
    """One of SGLang's pools, in bfloat16. `widths` has those of K and V, or that of a latent."""

    def __init__(
        self,
        layers: int,
        heads: int,
        widths: Sequence[int],
        page_size: int,
        pages: int,
        kv_class: type = MHATokenToKVPool,
    ) -> None:
        self.heads = heads
        self.is_mla = len(widths) == 1
        self.device = runtime_context.get_device().device
        common = {
            "size": (pages - 1) * page_size,  # SGLang adds a page for padding.
            "page_size": page_size,
            "dtype": torch.bfloat16,
            "layer_num": layers,
            "device": self.device,
            "enable_memory_saver": False,
        }
        if self.is_mla:
            rank = widths[0] - ROPE_WIDTH
            self.pool = MLATokenToKVPool(kv_lora_rank=rank, qk_rope_head_dim=ROPE_WIDTH, **common)
            self.tensors = list(self.pool.kv_buffer)
        else:
            self.pool = kv_class(head_num=heads, head_dim=widths[0], v_head_dim=widths[1], **common)
            self.tensors = [*self.pool.k_buffer, *self.pool.v_buffer]
        # These are views of the pool's memory, with one row for each page.
        self.buffers: list[torch.Tensor] = [
            tensor.view(pages, -1).view(torch.int64) for tensor in self.tensors
        ]


class _Side:
    """A pool that is registered with the transfer backend. One thread at a time may use it."""

    def __init__(self, pool: DevicePool, bootstrap_port: int) -> None:
        self._pool = pool
        self._bootstrap_address = f"{LOOPBACK}:{bootstrap_port}"
        self._metadata = MetadataBuffers(1, HIDDEN_SIZE, torch.bfloat16, max_sampling_mask_tokens=0)
        settings = runtime_context.get_disagg()
        # A hook in SGLang's queues gives kvconn its pool and its prompts. No queue runs here.
        self._needs_hooks = settings.disaggregation_transfer_backend == plugin.NAME
        # Threads that a daemon starts are daemons. SGLang's would keep the process from ending.
        with (
            settings.override(disaggregation_bootstrap_port=bootstrap_port),
            closing(Executor("kvconn-rig")) as daemon,
        ):
            self._manager = daemon.submit(self._start_manager).result()

    def _start_manager(self) -> Any:
        pool = self._pool
        manager = _backend_class(KVClassType.MANAGER)(
            describe_memory(pool, self._metadata),
            DisaggregationMode(runtime_context.get_disagg().disaggregation_mode),
            runtime_context.get_server_args(),
            pool.is_mla,
        )
        if self._needs_hooks:
            manager.start(scheduler_for(pool.heads), pool.pool, None)
        return manager

    def _prompt(self, pages: int) -> np.ndarray:
        return np.arange(pages * self._pool.pool.page_size)


class PrefillSide(_Side):
    """The side that has the KV. It runs the bootstrap server, through which a decoder finds it."""

    def __init__(self, pool: DevicePool, bootstrap_port: int) -> None:
        self._server = _backend_class(KVClassType.BOOTSTRAP_SERVER)(LOOPBACK, bootstrap_port)
        super().__init__(pool, bootstrap_port)

    def send(self, room: int, chunks: Sequence[np.ndarray], first_token: int) -> float:
        """Send the pages of a request. Return the `time.monotonic()` of the first chunk's start."""
        sender = _backend_class(KVClassType.SENDER)(self._manager, self._bootstrap_address, room)
        total_pages = sum(map(len, chunks))
        if self._needs_hooks:
            sender.open(self._prompt(total_pages))
        _wait_for(sender, KVPoll.WaitingForInput)
        self._metadata.output_ids[METADATA_SLOT, 0] = first_token
        sender.init(total_pages, METADATA_SLOT)
        began = time.monotonic()
        for pages in chunks:
            sender.send(pages)
        _wait_for(sender, KVPoll.Success)
        sender.clear()
        return began


class DecodeSide(_Side):
    """The side that needs the KV."""

    def receive(self, room: int, pages: np.ndarray) -> float:
        """Receive a request into `pages`. Return the `time.monotonic()` of its arrival."""
        address = self._bootstrap_address
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not self._manager.try_ensure_parallel_info(address):
            _pause(deadline)
        receiver = _backend_class(KVClassType.RECEIVER)(self._manager, address, room)
        if self._needs_hooks:
            receiver.open(self._prompt(len(pages)), is_rebootstrap=False)
        receiver.init(prefill_dp_rank=0)
        _wait_for(receiver, KVPoll.WaitingForInput)
        receiver.send_metadata(pages, METADATA_SLOT)
        _wait_for(receiver, KVPoll.Success)
        arrived = time.monotonic()
        receiver.clear()
        return arrived

    def first_token(self) -> int:
        return int(self._metadata.output_ids[METADATA_SLOT, 0])


def _backend_class(kind: KVClassType) -> Any:
    # Looking kvconn's name up replaces `get_kv_class`, so that must come first.
    backend = TransferBackend(runtime_context.get_disagg().disaggregation_transfer_backend)
    return utils.get_kv_class(backend, kind)


def scheduler_for(total_heads: int) -> SimpleNamespace:
    """Return all that kvconn's managers read of a scheduler, for a model with these KV heads."""
    model = SimpleNamespace(vocab_size=VOCABULARY_SIZE, get_total_num_kv_heads=lambda: total_heads)
    return SimpleNamespace(model_config=model)


def describe_memory(pool: DevicePool, metadata: MetadataBuffers) -> KVArgs:
    """Describe the memory of a single rank that has every layer, and no state beside its KV."""
    args = KVArgs()
    args.engine_rank = 0
    args.pp_rank = 0
    args.system_dp_rank = 0
    args.gpu_id = 0
    args.ib_device = None
    args.rust_http_port = None
    args.kv_cache_dtype_str = "bfloat16"
    args.page_size = pool.pool.page_size
    args.kv_head_num = pool.heads
    args.total_kv_head_num = pool.heads
    args.prefill_start_layer = 0
    args.prefill_end_layer = pool.pool.layer_num
    args.mla_compression_ratios = None
    args.kv_layer_ids = []
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = pool.pool.get_contiguous_buf_infos()
    args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens = metadata.get_buf_infos()
    # SGLang's servers tell NIXL that a pool is on a GPU wherever it is, and so fail on a CPU.
    args.kv_data_mem_kinds = ["VRAM" if pool.device == "cuda" else "DRAM"] * len(pool.buffers)
    for name in KVArgs.__annotations__:
        if name.startswith("state_"):
            setattr(args, name, [])
    return args


def _wait_for(transfer: Any, state: int) -> None:
    """Poll a sender or a receiver, as SGLang's scheduler does between its steps."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while (current := transfer.poll()) < state:
        if current == KVPoll.Failed:
            try:
                transfer.failure_exception()
            except Exception as error:
                raise OSError(f"SGLang's transfer failed: {error}") from error
        _pause(deadline)


def _pause(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError(f"SGLang's transfer did not end within {DEADLINE_SECONDS} s")
    time.sleep(POLL_SECONDS)

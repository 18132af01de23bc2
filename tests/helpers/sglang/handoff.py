"""Prefillers and decoders in this process: SGLang's real device pools behind the transfer backend.

The calls are those that SGLang's schedulers make. Every pool starts with random bytes of its own.
"""

import itertools
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import get_context

from kvconn.cli.vllm_process import free_port
from kvconn.engines.sglang.handoff import manager, prefill
from kvconn.engines.sglang.handoff.bootstrap import BootstrapServer
from kvconn.engines.sglang.handoff.decode import DecodeManager, Receiver
from kvconn.engines.sglang.handoff.settings import read_settings
from kvconn.engines.sglang.standalone import ROPE_WIDTH
from kvconn.engines.sglang.transfer_rig import DevicePool, describe_memory, scheduler_for
from tests.helpers.peers import until

LAYERS = 2
HEADS = 4
SLOTS = 256
ROW = 2  # The row of metadata that every request uses.
WAIT_SECONDS = 30

_seeds = itertools.count()


class OpaquePool(MHATokenToKVPool):
    """A kind of pool that kvconn does not know."""


class Rank:
    """One rank's memory. `states` lists each state's type, its items and its buffers' widths."""

    def __init__(self, kind, tp_size, page_size, slots, states):
        pool = DevicePool(
            LAYERS,
            heads=max(HEADS // tp_size, 1),
            widths=[32 + ROPE_WIDTH] if kind == "mla" else [16, 16],
            page_size=page_size,
            pages=slots // page_size + 1,
            kv_class=OpaquePool if kind == "opaque" else MHATokenToKVPool,
        )
        self.pool = pool.pool
        self.kv = pool.tensors
        self.states = [
            [torch.empty(items, width, dtype=torch.uint8, device=pool.device) for width in widths]
            for _, items, widths in states
        ]
        self.metadata = MetadataBuffers(4, 16, torch.float32, max_sampling_mask_tokens=0)
        generator = torch.Generator().manual_seed(next(_seeds))
        for buffer in self._buffers():
            raw = buffer.view(torch.uint8)
            raw.copy_(torch.randint(256, raw.shape, dtype=torch.uint8, generator=generator))

        args = self.args = describe_memory(pool, self.metadata)
        args.state_types = [state_type for state_type, _, _ in states]
        args.state_data_ptrs = [[each.data_ptr() for each in state] for state in self.states]
        args.state_data_lens = [[each.nbytes for each in state] for state in self.states]
        args.state_item_lens = [[each.shape[1] for each in state] for state in self.states]

    def snapshot(self):
        """Return a copy of the bytes of every buffer: the KV first, and then the states."""
        return [buffer.view(torch.uint8).cpu().clone() for buffer in self._buffers()]

    def holds(self, snapshot):
        return all(map(torch.equal, self.snapshot(), snapshot))

    def _buffers(self):
        return [*self.kv, *itertools.chain(*self.states)]


class Engine(ExitStack):
    """The ranks of one server in the `mode` "prefill" or "decode"."""

    def __init__(
        self,
        monkeypatch,
        mode,
        model,
        kind="kv",
        device="cpu",
        tp_size=1,
        page_size=4,
        slots=SLOTS,
        states=(),
    ):
        super().__init__()
        self.kind = kind
        self.page_size = page_size
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        arguments = {"model_path": model, "disaggregation_bootstrap_port": port, "device": device}
        self.ranks = []
        with get_context().override_server_args(host="127.0.0.1", **arguments):
            if mode == "prefill":
                self.callback(_stop, BootstrapServer("127.0.0.1", port))
            for index in range(tp_size):
                rank = Rank(kind, tp_size, page_size, slots, states)
                for module in manager, prefill:
                    monkeypatch.setattr(module, "get_parallel", _parallel(index, tp_size))
                manager_class = prefill.PrefillManager if mode == "prefill" else DecodeManager
                rank.manager = manager_class(rank.args, read_settings())
                rank.manager.start(scheduler_for(HEADS), rank.pool, None)
                self.enter_context(rank.manager.connector)
                leases = rank.manager.producer if mode == "prefill" else rank.manager.consumer
                self.enter_context(leases)
                self.ranks.append(rank)

    def pages(self, tokens, seed=0):
        """Return scattered pages for a prompt."""
        count = self.ranks[0].pool.size // self.page_size
        order = np.random.default_rng([seed, self.page_size]).permutation(count) + 1
        return order[: -(-tokens // self.page_size)].astype(np.int32)

    def slots(self, pages, tokens):
        every_slot = np.add.outer(pages * self.page_size, np.arange(self.page_size))
        return torch.from_numpy(every_slot.ravel()[:tokens]).long()

    def senders(self, room, prompt):
        senders = [prefill.Sender(rank.manager, self.address, room) for rank in self.ranks]
        for rank, sender in zip(self.ranks, senders, strict=True):
            sender.open(prompt)
            sender.init(-(-len(prompt) // self.page_size), ROW)
            rank.metadata.output_ids[ROW, 0] = room
        return senders

    def receivers(self, address, room, prompt):
        receivers = []
        for rank in self.ranks:
            until(lambda rank=rank: rank.manager.try_ensure_parallel_info(address), WAIT_SECONDS)
            receiver = Receiver(rank.manager, address, room)
            receiver.open(prompt, is_rebootstrap=False)
            receiver.init(0)
            receivers.append(receiver)
        return receivers


def _stop(server):
    """Close a bootstrap server. SGLang would leave its task pending, which asyncio complains of."""
    for task in list(server._background_tasks):
        server._loop.call_soon_threadsafe(task.cancel)
    until(lambda: not server._background_tasks, WAIT_SECONDS)
    server.close()


def _parallel(tp_rank, tp_size):
    """Stand in for `get_parallel`, whose groups would need a process for each rank."""
    place = SimpleNamespace(
        attn_tp_rank=tp_rank,
        attn_tp_size=tp_size,
        attn_dp_rank=0,
        attn_dp_size=1,
        dp_size=1,
        nnodes=1,
        load_balance_method="follow_bootstrap_room",
    )
    return lambda: place


def settle(sides, waiting=KVPoll.Transferring):
    """Poll until the ranks' joint state, which is the lowest, is another. Return it."""
    until(lambda: min([side.poll() for side in sides]) != waiting, WAIT_SECONDS)
    return min(side.poll() for side in sides)


def failure_of(side):
    """Wait for a sender or a receiver to fail, and return the reason that SGLang would get."""
    until(lambda: side.poll() == KVPoll.Failed, WAIT_SECONDS)
    try:
        side.failure_exception()
    except KVTransferError as error:
        return error.failure_reason
    raise AssertionError("failure_exception did not raise")

"""The peer: a NIXL read of the same pages, with descriptors prepared ahead as vLLM does."""

import os
import time
import uuid
from typing import Any

import numpy as np

from kvconn.cli.bench.sample import QUICK_SECONDS, Sample, quick_runs, time_in_turn
from kvconn.cli.bench.shapes import Shape
from kvconn.cli.bench.sides import DEST_SEED, SOURCE_SEED

DEADLINE_SECONDS = 60
# Without the first, a read between two processes on one GPU falls back to TCP.
AT_ITS_BEST = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_NET_DEVICES": "lo"}


class NixlSide:
    def __init__(self, device: str, tcp: bool) -> None:
        os.dup2(2, 1)
        os.environ.update(AT_ITS_BEST)
        if tcp and device == "cuda":
            os.environ["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "off"
        elif tcp:
            os.environ["UCX_TLS"] = "tcp"
        os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        from nixl._api import nixl_agent, nixl_agent_config

        self.device, self.kind = device, "VRAM" if device == "cuda" else "DRAM"
        self.agent = nixl_agent(str(uuid.uuid4()), nixl_agent_config(backends=["UCX"]))
        self.registered: Any = None
        self.remote: Any = None

    def serve(self, shape: Shape, tokens: int) -> tuple[bytes, int]:
        sample = self._register(Sample(shape, tokens, self.device, SOURCE_SEED))
        return self.agent.get_agent_metadata(), sample.memory.data_ptr()

    def read(
        self, shape: Shape, tokens: int, peer: tuple[bytes, int], repeat: int
    ) -> tuple[float, bool]:
        expected = Sample(shape, tokens, self.device, SOURCE_SEED)
        dest = self._register(Sample(shape, tokens, self.device, DEST_SEED))
        remote = self.agent.add_remote_agent(peer[0])
        ours = self._prepare("NIXL_INIT_AGENT", dest.memory.data_ptr(), dest)
        theirs = self._prepare(remote, peer[1], dest)
        indices = _indices(dest), _indices(expected)

        def transfer() -> None:
            handle = self.agent.make_prepped_xfer("READ", ours, indices[0], theirs, indices[1])
            state, deadline = self.agent.transfer(handle), time.monotonic() + DEADLINE_SECONDS
            while state == "PROC" and time.monotonic() < deadline:
                state = self.agent.check_xfer_state(handle)
            if state != "DONE":
                raise OSError(f"NIXL's read ended in state {state}")
            self.agent.release_xfer_handle(handle)

        dest.poison()
        (seconds,) = time_in_turn(dest, repeat, transfer)
        if seconds < QUICK_SECONDS:
            (seconds,) = time_in_turn(dest, quick_runs(repeat), transfer)
        for handle in ours, theirs:
            self.agent.release_dlist_handle(handle)
        self.agent.remove_remote_agent(remote)
        return seconds, dest.equals(expected)

    def _register(self, sample: Sample) -> Sample:
        if self.registered is not None:
            self.agent.deregister_memory(self.registered)
        self.sample, self.registered = sample, self.agent.register_memory(sample.memory)
        return sample

    def _prepare(self, agent: str, address: int, like: Sample) -> Any:
        """A descriptor for each page, or for each block where a block's layers adjoin."""
        size = like.memory.stride(0 if like.shape.block_outermost else 1) * 2
        rows = np.zeros((like.memory.nbytes // size, 3), np.uint64)
        rows[:, 0], rows[:, 1] = np.arange(len(rows)) * size + address, size
        return self.agent.prep_xfer_dlist(agent, self.agent.get_xfer_descs(rows, self.kind))


def _indices(sample: Sample) -> np.ndarray:
    layers = np.arange(1 if sample.shape.block_outermost else sample.shape.layers)
    return (layers[:, None] * sample.cache.num_blocks + sample.blocks).ravel().astype(np.int32)

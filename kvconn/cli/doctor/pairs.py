"""A hand-off from every GPU to every other, out of plain memory and out of VMM memory.

Each is a first contact, so it runs the trials that engines run. Each GPU has one child process,
which sees only that GPU, as an engine does.
"""

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from kvconn import KVCache, Layer
from kvconn.cli.child import Child, ChildError, print_to_stderr
from kvconn.cli.doctor import handoff
from kvconn.cli.doctor.local import GPU_MEMORY_FIX, is_cuda_out_of_memory
from kvconn.cli.doctor.report import CHECK_SECONDS, FAIL, NOTE, OK, WARN, Finding, from_error
from kvconn.cli.doctor.settings import Settings
from kvconn.cli.harness import Decoder, Prefiller, new_request_id
from kvconn.copy import driver
from kvconn.copy.vmm import allocate_vmm
from kvconn.handoff.transports.registry import Choice

CHECK = "gpu pair"
PLAIN = "plain"
VMM = "VMM"

# The cache holds just the prompt. Its dimensions are layer, block, token, head and byte.
SHAPE = (32, 16, 16, 8, 512)
BLOCKS = range(SHAPE[1])
CACHE_BYTES = 32 << 20

FAILURE_FIX = 'Keep engines off this pair of GPUs, or give them "map_gpu":false.'


class GpuSide:
    """The object in one GPU's process: a prefiller for each kind of memory, and a cache to fill."""

    def __init__(self, settings: Settings, env: Mapping[str, str]) -> None:
        print_to_stderr()
        os.environ.update(env)  # This must come before CUDA starts.
        self._options = settings.options
        self._dest = torch.empty(CACHE_BYTES, dtype=torch.uint8, device=settings.device)
        self._prefillers: dict[str, Prefiller] = {}
        self._digests: dict[str, bytes] = {}
        self._why_no_vmm = ""
        self._serve(PLAIN, torch.empty_like(self._dest))
        try:
            vmm_memory = _allocate_vmm_tensor()
        except driver.CudaError as error:
            self._why_no_vmm = str(error)
        else:
            self._serve(VMM, vmm_memory)

    def why_no_vmm(self) -> str:
        return self._why_no_vmm

    def close(self) -> None:
        for prefiller in self._prefillers.values():
            prefiller.close()

    def offer(self, memory: str) -> tuple[str, bytes]:
        """Return a ticket for the whole cache in that kind of memory, and the cache's digest."""
        prefiller = self._prefillers[memory]
        ticket = prefiller.offer(new_request_id(), handoff.PROMPT, BLOCKS, written=True)
        return ticket, self._digests[memory]

    def load(self, ticket: str) -> tuple[Choice, bytes]:
        """Load with a new decoder. Return the way that it chose, and the digest of what arrived."""
        self._dest.zero_()
        with Decoder(_as_cache(self._dest), handoff.MODEL, self._options) as decoder:
            decoder.load(ticket, handoff.PROMPT, BLOCKS)
            return decoder.connector.transports.choices[-1], _digest(self._dest)

    def _serve(self, name: str, memory: torch.Tensor) -> None:
        generator = torch.Generator()
        generator.seed()
        memory.copy_(torch.randint(256, (CACHE_BYTES,), dtype=torch.uint8, generator=generator))
        self._digests[name] = _digest(memory)
        self._prefillers[name] = Prefiller(_as_cache(memory), handoff.MODEL, self._options)


def _allocate_vmm_tensor() -> torch.Tensor:
    """Return bytes in VMM memory on the process's GPU. They last until the process ends."""
    with driver.on_device(0):
        address = allocate_vmm(CACHE_BYTES, ExitStack())
    interface = {"shape": (CACHE_BYTES,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def _as_cache(memory: torch.Tensor) -> KVCache:
    tensors = memory.view(SHAPE).transpose(2, 3).view(torch.bfloat16)
    return KVCache({str(index): Layer.packed_kv(tensor) for index, tensor in enumerate(tensors)})


def _digest(memory: torch.Tensor) -> bytes:
    return hashlib.sha256(memory.cpu().numpy().data).digest()


class _Children(ExitStack):
    """The child process of each side. With several GPUs, side i is on GPU i."""

    def __init__(self, settings: Settings, gpus: int) -> None:
        super().__init__()
        self._settings = settings
        self._gpus = gpus
        self._running: dict[int, Child] = {}

    def start(self, side: int) -> None:
        child = Child(GpuSide, self._settings, handoff.environment(side, self._gpus))
        self._running[side] = self.enter_context(child)
        self.callback(child.begin, "close")

    def call(self, side: int, method: str, *args: object) -> Any:
        """Call a side's GpuSide. A fault may leave CUDA unusable, so it ends that child."""
        if side not in self._running:
            self.start(side)
        try:
            return self._running[side].call(method, *args, timeout=CHECK_SECONDS)
        except ChildError:
            self._running.pop(side).process.kill()
            raise

    def gpu(self, side: int) -> int:
        return min(side, self._gpus - 1)


def check_gpu_pairs(settings: Settings, gpus: int) -> Iterator[Finding]:
    """Try each ordered pair of GPUs, or two processes on the only one."""
    options = settings.options
    if not gpus or options.backend not in ("auto", "shm") or not options.map_gpu:
        return
    options = replace(options, backend="shm", host=None, ports=None)
    sides = range(max(gpus, 2))
    with _Children(settings._replace(options=options), gpus) as children:
        for side in sides:
            children.start(side)
        memories_by_side = {}
        for side in sides:
            gpu = children.gpu(side)
            try:
                why_no_vmm = children.call(side, "why_no_vmm")
            except ChildError as error:
                yield _describe_lost_gpu(gpu, error)
                continue
            if why_no_vmm:
                yield Finding(CHECK, NOTE, f"GPU {gpu} cannot export VMM memory: {why_no_vmm}")
            memories_by_side[side] = [PLAIN] if why_no_vmm else [PLAIN, VMM]
        for source, dest in itertools.permutations(memories_by_side, 2):
            if source < dest or gpus > 1:  # On one GPU, both directions are the same.
                for memory in memories_by_side[source]:
                    yield _try_pair(children, source, dest, memory)


def _try_pair(children: _Children, source: int, dest: int, memory: str) -> Finding:
    facts = {"source": children.gpu(source), "dest": children.gpu(dest), "memory": memory}
    subject = "GPU {source} to GPU {dest}, {memory} memory".format_map(facts)
    try:
        ticket, sent = children.call(source, "offer", memory)
        choice, arrived = children.call(dest, "load", ticket)
    except ChildError as error:
        return Finding(CHECK, FAIL, f"{subject}: {str(error).strip()}", FAILURE_FIX, facts)
    facts["backend"] = choice.transport
    if arrived != sent:
        text = f"{subject}: wrong bytes came over {choice.transport}"
        return Finding(CHECK, FAIL, text, FAILURE_FIX, facts)
    text = f"{subject}: {choice.describe()}"
    if choice.slow:
        return Finding(CHECK, WARN, text, handoff.RING_FIX, facts)
    return Finding(CHECK, OK, text, facts=facts)


def _describe_lost_gpu(gpu: int, error: ChildError) -> Finding:
    if is_cuda_out_of_memory(error):  # An engine may be running there, which is no fault.
        return Finding(CHECK, WARN, f"GPU {gpu} has no room for the trials", GPU_MEMORY_FIX)
    finding = from_error(CHECK, error, "Leave that GPU out of CUDA_VISIBLE_DEVICES.")
    return finding._replace(text=f"GPU {gpu}: {finding.text}")

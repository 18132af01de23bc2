"""The only memory that NIXL may touch, and the slots into which it is cut.

Each end of a rank has its own, which all of that end's peers share. It never grows.
"""

import hashlib
import logging
import os
import threading
from collections import deque
from contextlib import ExitStack

import numpy as np

from kvconn.cache.groups import SlicesByPair
from kvconn.cache.plan import Checksum, Plan
from kvconn.cache.spec import ceil_div
from kvconn.copy import driver
from kvconn.copy.checksum import PARTS, RESULT_BYTES
from kvconn.copy.free_memory import SPARE_BYTES, require_free_memory
from kvconn.copy.host import bytes_at
from kvconn.copy.memory import address_of, create_private_memory
from kvconn.handoff.transports.nixl.agent import Agent, NixlError
from kvconn.handoff.transports.nixl.devices import reaches_gpu
from kvconn.handoff.transports.nixl.messages import Region
from kvconn.handoff.transports.nixl.network import Network
from kvconn.handoff.transports.ring import Chunk, Ring, packed_rings, pin
from kvconn.rank import Rank

log = logging.getLogger(__name__)

MIN_SLOTS = 4
MAX_SLOTS = 16
SLOT_ALIGNMENT = 256
GPU_SLOT_BYTES = 64 << 20  # A GPU copies less than this faster than Python can ask for it.
HOST_SLOT_BYTES = 4 << 20
MIN_GPU_BYTES = 16 << 20  # With less room than this on the GPU, the slots are in host memory.
GPU_PAGE_BYTES = 2 << 20  # Peers map whole pages, which must hold nothing else.
KNOWN_BYTES = 256 << 10


def known_bytes(seed: bytes, size: int) -> np.ndarray:
    """Return the bytes with which a path is tried."""
    return np.frombuffer(hashlib.shake_128(seed).digest(size), np.uint8)


class SlotPool:
    """The numbers of the free slots, which threads get in the order in which they asked."""

    def __init__(self, count: int) -> None:
        self._changed = threading.Condition()
        self._free = deque(range(count))
        self._waiting: deque[object] = deque()

    def take(self, seconds: float) -> int | None:
        """Return a slot, or None if none comes free in time."""
        place = object()
        with self._changed:
            self._waiting.append(place)
            try:
                if self._changed.wait_for(
                    lambda: self._free and self._waiting[0] is place, seconds
                ):
                    return self._free.popleft()
                return None
            finally:
                self._waiting.remove(place)
                self._changed.notify_all()

    def take_further(self) -> int | None:
        """Return a slot at once for a transfer that has one, unless it is the last or is wanted."""
        with self._changed:
            if len(self._free) > 1 and not self._waiting:
                return self._free.popleft()
            return None

    def give_back(self, slot: int) -> None:
        with self._changed:
            self._free.append(slot)
            self._changed.notify_all()

    def is_wanted(self) -> bool:
        return bool(self._waiting)


class Staging:
    """An agent, and the memory that is registered with it: the slots, and then the known bytes.

    Any thread may use it. A slot belongs to the thread that took it from `pool`.
    """

    def __init__(self, rank: Rank, network: Network, serves: bool) -> None:
        self._rank = rank
        self._memory = ExitStack()
        self.agent = Agent(rank, network.ucx_settings, serves)
        try:
            if not self._try_gpu(network):
                self._use_host()
            sums_size = MAX_SLOTS * RESULT_BYTES
            sums_address, self._sums_for_plans = self._allocate_on_host(sums_size)
            self._sums = bytes_at(sums_address, sums_size).view(np.uint64).reshape(-1, PARTS)
            self.seed = os.urandom(16)
            self.write(self.known, known_bytes(self.seed, self.known.size))
        except BaseException:
            self.close()
            raise
        self.pool = SlotPool(len(self.slots))

    def rings(self, pairs: SlicesByPair, slot_bytes: int) -> list[Ring]:
        """Return the rings that plan a connection's chunks. The caller chooses each one's slot."""
        device = "cpu" if self.known.gpu is None else "cuda"
        return packed_rings(self._rank, pairs, device, self._slots_for_plans, slot_bytes)

    def copy(self, plan: Plan, chunk: Chunk) -> int:
        """Run a plan that fills or drains a chunk's slot, wait for it, and return the checksum."""
        sums = self._sums[chunk.slot]
        sums[:] = 0
        result = self._sums_for_plans + chunk.slot * RESULT_BYTES
        checksum = Checksum(self._slots_for_plans[chunk.slot], chunk.size, result)
        self._rank.copier.run([plan._replace(checksum=checksum)])
        return int(sums.sum())

    def write(self, region: Region, data: np.ndarray) -> None:
        if region.gpu is None:
            bytes_at(region.address, region.size)[:] = data
        else:
            self._rank.copier.write(region.address, data)

    def read(self, region: Region) -> np.ndarray:
        if region.gpu is None:
            return bytes_at(region.address, region.size).copy()
        return self._rank.copier.read(region.address, region.size)

    def close(self) -> None:
        self.agent.close()  # Only this ends the reads that peers or this rank have left unfinished.
        self._memory.close()

    def _try_gpu(self, network: Network) -> bool:
        """Put the slots on the GPU, and return whether they can be there."""
        if self._rank.cache.device != "cuda" or not self._rank.options.map_gpu:
            return False
        copier = self._rank.copier
        try:
            with copier.device_context(), ExitStack() as stack:
                gpu = driver.get("cuCtxGetDevice")
                if network.uses_rdma and not reaches_gpu(gpu):
                    raise NixlError("RDMA cannot reach the GPU; load the module nvidia-peermem")
                offsets = _slot_offsets(self._room_on_gpu(), GPU_SLOT_BYTES)
                size = ceil_div(offsets.stop + KNOWN_BYTES, GPU_PAGE_BYTES) * GPU_PAGE_BYTES
                require_free_memory(size, "NIXL's staging")
                # Both CUDA IPC and RDMA can register this kind of memory, unlike VMM memory.
                address = stack.enter_context(copier.allocate(size))
                self._register(Region(address, size, gpu), offsets, for_plans=address)
                self._memory.push(stack.pop_all())
        except (driver.CudaError, NixlError) as error:
            log.warning("kvconn: NIXL's staging is in host memory, because %s", error)
            return False
        return True

    def _room_on_gpu(self) -> int:
        """Return how many bytes to take, which leaves the other transports half of the room."""
        room = max((driver.free_memory() - SPARE_BYTES) // 2, MIN_GPU_BYTES)
        return min(self._rank.options.nixl_staging, room)

    def _use_host(self) -> None:
        offsets = _slot_offsets(self._rank.options.nixl_staging, HOST_SLOT_BYTES)
        size = offsets.stop + KNOWN_BYTES
        address, for_plans = self._allocate_on_host(size)
        self._register(Region(address, size, gpu=None), offsets, for_plans)

    def _allocate_on_host(self, size: int) -> tuple[int, int]:
        """Return the address of new pinned memory, and its address for plans."""
        on_gpu = self._rank.cache.device != "cpu"
        memory = create_private_memory(size, hide_from_forks=True, prefault=on_gpu)
        self._memory.enter_context(memory)
        address = address_of(memory)
        return address, pin(self._rank.copier, address, size, self._memory)

    def _register(self, region: Region, offsets: range, for_plans: int) -> None:
        self.agent.register(region)
        self.slot_bytes = offsets.step
        self.slots = tuple(region.part(offset, offsets.step) for offset in offsets)
        self.known = region.part(offsets.stop, KNOWN_BYTES)
        self._slots_for_plans = range(for_plans, for_plans + offsets.stop, offsets.step)


def _slot_offsets(size: int, max_slot_bytes: int) -> range:
    """Cut at most `size` bytes into slots."""
    slot_bytes = min(size // MIN_SLOTS, max_slot_bytes)
    slot_bytes -= slot_bytes % SLOT_ALIGNMENT
    count = min(size // slot_bytes, MAX_SLOTS)
    return range(0, count * slot_bytes, slot_bytes)

"""The decoder's end of a mapping: it maps a prefiller's cache, tries it, and reads it in place.

    The prefiller is      Trials                                    Thread blocks of a load
    on this GPU           random bytes                              no limit
    on another GPU        random bytes; its cache against a ring    as many as fill the link
    of the first release  its cache against a ring                  as many as make it faster

The first release offers no random bytes, and does not say which GPU it has.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from kvconn.cache.groups import SlicesByPair, uniform_group_of
from kvconn.cache.plan import Route, plan
from kvconn.cache.spec import CacheSpec
from kvconn.copy.base import Copier, Fence
from kvconn.copy.driver import CudaError
from kvconn.handoff.transports.base import RowRange, Transfer
from kvconn.handoff.transports.shm import cuda_ipc, trial
from kvconn.handoff.transports.shm.host_ring import RingReader
from kvconn.handoff.transports.shm.messages import (
    NAME,
    Allocation,
    Descriptor,
    Export,
    Hello,
    Trial,
    TrialDone,
)
from kvconn.handoff.transports.shm.trial import Timing, TrialFailed, Unmappable
from kvconn.net.connection import Connection, HungUp
from kvconn.rank import Endpoint, Rank

MAX_VERDICTS = 256

# Opens a ring from the same prefiller into the cache of the given rank.
OpenRing = Callable[[Rank, SlicesByPair], RingReader]


class _Offer(NamedTuple):
    """All that a prefiller sends to a decoder that may map its cache."""

    export: Export
    fds: list[int]
    trial: Trial | None
    trial_fds: list[int]


class _Link(NamedTuple):
    """What the outcome of a trial depends on, besides this rank's own GPU."""

    source: bytes | str  # The prefiller's GPU, or its address if it names none.
    vmm: bool


class Importer:
    """Holds the scratch memory that trials write to, and what they found about each link.

    A link is timed only once, because pinning a ring is slow. A link that has failed is not tried
    again, because one that damages bytes only now and then would pass in the end.

    The connector's thread makes and closes it. Several threads may call `connect` at once, and
    their trials then take turns.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._memory = ExitStack()
        self._lock = threading.Lock()  # It guards the scratch memory and changes to the verdicts.
        self._verdicts: dict[_Link, Timing | str] = {}  # A string says why the link is not used.
        self.obstacle = ""  # If this is set, `connect` must not be called.
        try:
            with rank.copier.device_context():
                self._gpu = cuda_ipc.gpu_id()
            self._scratch = self._memory.enter_context(rank.copier.allocate(trial.SCRATCH_BYTES))
        except CudaError as error:
            self.obstacle = f"the decoder has no memory for a trial: {error}"

    def connect(
        self, peer: Endpoint, pairs: SlicesByPair, connection: Connection, open_ring: OpenRing
    ) -> "MappedReader":
        """Return a reader that owns `connection`, or close that and raise, as with Unmappable."""
        copier = self._rank.copier
        with copier.device_context(), ExitStack() as stack, ExitStack() as descriptors:
            stack.callback(connection.close)
            connection.send(Hello(map_gpu=True, gpu=self._gpu))
            offer = _receive_offer(connection, descriptors, stack)
            same_gpu = offer.export.gpu == self._gpu
            link = _Link(offer.export.gpu or peer.addresses[NAME], vmm=bool(offer.fds))
            verdict = self._verdicts.get(link)
            if isinstance(verdict, str):
                raise Unmappable(verdict)
            if not same_gpu and trial.peer_access_is_off():
                raise Unmappable(f"the decoder has {trial.PEER_ACCESS_OFF}")
            try:
                self._check_random_bytes(connection, offer, stack)
                mapped = _map_cache(peer.cache, offer.export.allocations, offer.fds, stack)
                if not same_gpu and verdict is None:
                    verdict = self._try_against_ring(offer, mapped, pairs, open_ring)
                    self._remember(link, verdict)
            except TrialFailed as failure:
                if not connection.alive():  # The prefiller may have changed the bytes since.
                    raise HungUp from None
                self._remember(link, str(failure))
                raise
            routes = _routes(mapped, self._rank.cache, pairs)
            return MappedReader(copier, connection, routes, verdict, stack.pop_all())

    def close(self) -> None:
        self._memory.close()

    def _check_random_bytes(self, connection: Connection, offer: _Offer, stack: ExitStack) -> None:
        if offer.trial is None:
            return
        random_cache = trial.random_cache(self._rank.cache.device, offer.trial.address)
        # Unmapping may wait for the GPU, so these few bytes stay mapped for as long as the cache.
        mapped = _map_cache(random_cache, [offer.trial.allocation], offer.trial_fds, stack)
        with self._lock:
            trial.check_random_bytes(self._rank.copier, mapped, offer.trial.digest, self._scratch)
        connection.send(TrialDone())

    def _try_against_ring(
        self, offer: _Offer, mapped: CacheSpec, pairs: SlicesByPair, open_ring: OpenRing
    ) -> Timing:
        """Raise Unmappable unless the mapping gives the ring's bytes, and gives them sooner."""
        limits: Sequence[int] = trial.BLOCK_LIMITS
        if not offer.export.gpu:  # It may be on this GPU, where every thread block helps.
            limits = (*limits, trial.NO_LIMIT)
        reads = trial.RingTrial(self._rank.copier, mapped, pairs[0], self._scratch)
        ring = open_ring(self._rank._replace(cache=reads.dest), (reads.slices,))
        with closing(ring), self._lock:
            compared = reads.compare(ring.read)
            if not compared and offer.trial is None:
                raise Unmappable(
                    "the prefiller's kvconn is too old to offer a trial, and no KV was found in "
                    "its cache to serve as one; upgrade it"
                )
            timing = reads.time(ring.read, limits)
        if timing.ring > timing.mapped:
            raise TrialFailed(
                f"a trial moved {timing.ring:.4g} GB/s that way, "
                f"and only {timing.mapped:.4g} GB/s from GPU to GPU"
            )
        return timing

    def _remember(self, link: _Link, verdict: Timing | str) -> None:
        with self._lock:
            if not isinstance(self._verdicts.get(link), str):  # A failure is final.
                self._verdicts[link] = verdict
            if len(self._verdicts) > MAX_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]


def _receive_offer(connection: Connection, descriptors: ExitStack, stack: ExitStack) -> _Offer:
    """Take the answer to a Hello. `stack` will tell the prefiller when nothing is mapped."""
    export = connection.receive(Export)
    if export.refusal:
        raise Unmappable(export.refusal)
    fds = _receive_fds(connection, export.allocations, descriptors)
    if not export.gpu:
        return _Offer(export, fds, trial=None, trial_fds=[])
    offered = connection.receive(Trial)
    pipe = connection.receive_fd()
    stack.callback(os.close, pipe)
    return _Offer(export, fds, offered, _receive_fds(connection, [offered.allocation], descriptors))


def _map_cache(
    cache: CacheSpec, allocations: Sequence[Allocation], fds: Sequence[int], stack: ExitStack
) -> CacheSpec:
    try:
        return cuda_ipc.map_cache(cache, allocations, fds, stack)
    except CudaError as error:
        raise Unmappable(f"this GPU cannot map the prefiller's cache: {error}") from None


def _receive_fds(
    connection: Connection, allocations: Sequence[Allocation], stack: ExitStack
) -> list[int]:
    """Return the file descriptor of each VMM allocation. `stack` will close them."""
    fds = []
    for allocation in allocations:
        if not allocation.ipc_handle:
            connection.receive(Descriptor)
            fd = connection.receive_fd()
            stack.callback(os.close, fd)
            fds.append(fd)
    return fds


def _routes(source: CacheSpec, dest: CacheSpec, pairs: SlicesByPair) -> list[Route]:
    routes = []
    for slices in pairs:
        source_group = uniform_group_of(source, slices)
        dest_group = uniform_group_of(dest, slices)
        routes.append(Route(source_group.cache, dest_group.cache, slices))
    return routes


class MappedReader:
    """Reads a prefiller's cache in place, with one kernel launch for each transfer.

    It holds the mapping and a route for each group pair. Its connection carries nothing, and only
    shows that the prefiller still serves that memory. The model's thread or the session's calls it.
    """

    transport = NAME
    one_sided = True

    def __init__(
        self,
        copier: Copier,
        connection: Connection,
        routes: list[Route],
        timing: Timing | None,
        stack: ExitStack,
    ) -> None:
        self._copier = copier
        self._connection = connection
        self._routes = routes
        self._stack = stack
        # A thread block that waits for a link keeps the model's kernels off its multiprocessor.
        self._max_blocks = timing.max_blocks if timing else trial.NO_LIMIT
        self.explanation = "GPU to GPU, reading its cache in place"
        if self._max_blocks:
            self.explanation += f" with {self._max_blocks} thread blocks"
        if timing:
            self.explanation += (
                f" (a trial moved {timing.mapped:.4g} GB/s, against {timing.ring:.4g} by the ring)"
            )

    def submit(self, ranges: Sequence[RowRange], after: Fence) -> Transfer:
        plans = []
        for pair, source, dest, start, stop in ranges:
            if dest is not None and start < stop:
                route = self._routes[pair]
                plans.append(
                    plan(route, source, dest, stop - start, source_start=start, dest_start=start)
                )
        return _QueuedTransfer(self._copier.start(plans, after, self._max_blocks))

    def alive(self) -> bool:
        return self._connection.alive()

    def close(self) -> None:
        self._copier.drain()  # A queued copy must not outlive the mapping that it reads.
        with self._copier.device_context():
            self._stack.close()


class _QueuedTransfer:
    """A copy that is queued on the device."""

    def __init__(self, has_ended: Callable[[], bool]) -> None:
        self._has_ended = has_ended

    def poll(self) -> bool:
        return self._has_ended()

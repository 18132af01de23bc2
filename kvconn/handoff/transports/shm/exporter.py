"""The prefiller's end of a mapping: it exports the cache, and outlasts the decoders that map it."""

import logging
import os
import select
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kvconn.copy.driver import CudaError
from kvconn.handoff.transports.shm import cuda_ipc, trial
from kvconn.handoff.transports.shm.messages import Descriptor, Export, Hello, Trial, TrialDone
from kvconn.net.connection import Connection
from kvconn.net.serving import ATTACHED, Serving
from kvconn.rank import Rank

log = logging.getLogger(__name__)

# The driver packs smaller allocations together, and would export their neighbours with them.
TRIAL_ALLOCATION_BYTES = 2 << 20

# These hold memory that a decoder may still have mapped, until this process ends.
_never_freed: list[object] = []


class Exporter:
    """Holds the memory for trials, and knows which decoders have the cache open by legacy IPC.

    CUDA leaves it undefined to free such memory before every decoder has closed it. VMM memory
    needs no such care, since a mapping keeps it alive.

    The connector's thread makes and closes it. Several threads may call `serve` at once.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._memory = ExitStack()
        self._lock = threading.Lock()  # It guards the next four.
        self._running_trials = 0
        self._digest = b""
        self._pipes: list[int] = []  # A decoder closes the other end of one when it has unmapped.
        self._has_silent_decoder = False  # The first release never says that it has unmapped.
        self._obstacle = ""
        try:
            with rank.copier.device_context():
                self._gpu = cuda_ipc.gpu_id()
                memory = rank.copier.allocate(TRIAL_ALLOCATION_BYTES, cuda_ipc.is_vmm(rank.cache))
                self._trial_address = self._memory.enter_context(memory)
        except CudaError as error:
            self._obstacle = f"the prefiller cannot export memory for a trial: {error}"

    def serve(self, connection: Connection, hello: Hello) -> Serving:
        """Answer a decoder that wants to map the cache, and see it through its trial."""
        refusal = self._obstacle
        if not refusal and hello.gpu != self._gpu and trial.peer_access_is_off():
            refusal = f"the prefiller has {trial.PEER_ACCESS_OFF}"
        if refusal:
            connection.send(Export((), refusal))
            return
        with self._random_bytes() as digest:
            offered_trial = self._export(connection, hello, digest)
            # The decoder's first mapping of another GPU can be slow, so it gets no deadline.
            if offered_trial:
                yield ATTACHED
                connection.receive(TrialDone)

    def close(self) -> None:
        """Wait for decoders to unmap, which they do when hung up on. Never free what they keep."""
        deadline = time.monotonic() + self._rank.options.timeout
        unmapped = all(_has_closed(pipe, deadline - time.monotonic()) for pipe in self._pipes)
        while self._pipes:
            os.close(self._pipes.pop())
        if unmapped and not self._has_silent_decoder:
            self._memory.close()
            return
        log.warning(
            "kvconn: a decoder may still have the cache mapped, so its GPU memory stays allocated "
            "until this process ends"
        )
        _never_freed.append((self._rank.tensors, self._memory))

    @contextmanager
    def _random_bytes(self) -> Iterator[bytes]:
        """Draw new bytes, and give their digest. Trials that overlap share the same bytes."""
        with self._lock:
            if not self._running_trials:
                self._digest = trial.write_random_bytes(self._rank.copier, self._trial_address)
            self._running_trials += 1
        try:
            yield self._digest
        finally:
            with self._lock:
                self._running_trials -= 1

    def _export(self, connection: Connection, hello: Hello, digest: bytes) -> bool:
        """Send the cache or a refusal, and return whether a trial went with it."""
        cache = self._rank.cache
        random_cache = trial.random_cache(cache.device, self._trial_address)
        with self._rank.copier.device_context(), ExitStack() as stack:
            try:
                allocations, fds = cuda_ipc.export(cache, stack)
                (trial_allocation,), trial_fds = cuda_ipc.export(random_cache, stack)
            except CudaError as error:
                connection.send(Export((), f"the prefiller cannot export its cache: {error}"))
                return False
            legacy = len(fds) < len(allocations)
            pipe = self._open_pipe(legacy, stack) if hello.gpu else None
            if legacy and pipe is None:
                self._has_silent_decoder = True
            connection.send(Export(tuple(allocations), gpu=self._gpu))
            _send_fds(connection, fds)
            if pipe is None:
                return False
            connection.send(Trial(self._trial_address, trial_allocation, digest), pipe)
            _send_fds(connection, trial_fds)
            return True

    def _open_pipe(self, watch: bool, stack: ExitStack) -> int:
        """Return the decoder's end of a new pipe, whose copy here `stack` will close."""
        ours, theirs = os.pipe()
        stack.callback(os.close, theirs)
        if not watch:
            os.close(ours)
            return theirs
        with self._lock:
            for pipe in list(self._pipes):
                if _has_closed(pipe, 0):
                    self._pipes.remove(pipe)
                    os.close(pipe)
            self._pipes.append(ours)
        return theirs


def _send_fds(connection: Connection, fds: list[int]) -> None:
    for fd in fds:
        connection.send(Descriptor(), fd)


def _has_closed(pipe: int, seconds: float) -> bool:
    """Wait up to `seconds` for the other end of a pipe to close, and return whether it has."""
    poll = select.poll()
    poll.register(pipe, select.POLLHUP)
    return bool(poll.poll(max(seconds, 0) * 1000))

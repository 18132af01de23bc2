"""A mapping's trials at first contact, and what a prefiller owes the decoders that map it.

One device plays two GPUs here. The tests give each rank its own identity, and damage or slow the
reads through the mapping. On a CPU, both engines are in this process.
"""

import gc
import logging
import os
import threading
import time
import weakref
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from kvconn.cli.child import Child
from kvconn.copy import driver
from kvconn.copy.cuda import CudaCopier
from kvconn.copy.host import HostCopier
from kvconn.errors import Cause
from kvconn.handoff.transports.shm import cuda_ipc, exporter, importer, trial
from kvconn.handoff.transports.shm.messages import Export, Hello, TrialDone
from kvconn.net.connection import Connection
from tests.helpers.caches import Geometry
from tests.helpers.mapping import map_host_memory, pretend_other_gpu
from tests.helpers.peers import Decoder, Prefiller

GEOMETRY = Geometry(widths=(128, 128))
OPTIONS = {"backend": "shm", "ring_size": "4MiB"}
RING_GBPS = 10


class Link:
    """Stands between the decoder's copier and the mappings, and keeps the clock that trials read.

    The ring moves RING_GBPS. The mapping moves `gbps_per_block` for each thread block, up to
    `gbps`, and the copies themselves are real.
    """

    def __init__(self, monkeypatch):
        self.gbps = 50
        self.gbps_per_block = 10
        self.damaged = set()  # Reads of these get a wrong bit: "random" bytes, or the "cache".
        self.before_read = lambda: None
        self.ring_trials = 0
        self.load_limits = []  # The `max_blocks` of each load.
        self._now = 0.0
        self._mapped = {}  # Each mapped cache, by its `id`.
        monkeypatch.setattr(trial, "time", SimpleNamespace(perf_counter=lambda: self._now))
        monkeypatch.setattr(trial, "TIMED_BYTES", (1 << 18, 1 << 20))
        self._watch_mappings(monkeypatch)
        for copier_class in (HostCopier, CudaCopier):
            self._watch_copier(monkeypatch, copier_class)

    def _watch_mappings(self, monkeypatch):
        map_cache = cuda_ipc.map_cache
        compare = trial.RingTrial.compare

        def record_mapping(*args):
            mapped = map_cache(*args)._replace()  # On a CPU, only `is` tells it from the original.
            self._mapped[id(mapped)] = mapped
            return mapped

        def count_ring_trial(*args):
            self.ring_trials += 1
            return compare(*args)

        monkeypatch.setattr(cuda_ipc, "map_cache", record_mapping)
        monkeypatch.setattr(trial.RingTrial, "compare", count_ring_trial)

    def _watch_copier(self, monkeypatch, copier_class):
        real_run = copier_class.run
        real_start = copier_class.start

        def run(copier, plans, done=None, max_blocks=0):
            if done:  # Only a ring passes this.
                return real_run(copier, map(self._pass_ring, plans), done)
            self.before_read()
            real_run(copier, plans, None, max_blocks)
            for plan in plans:
                self._pass_mapping(copier, plan, max_blocks)

        def start(copier, plans, after, max_blocks=0):
            self.load_limits.append(max_blocks)
            return real_start(copier, plans, after, max_blocks)

        monkeypatch.setattr(copier_class, "run", run)
        monkeypatch.setattr(copier_class, "start", start)

    def _pass_ring(self, plan):
        if not plan.route.dest.layers[0].fields[0].page_stride:  # It writes to scratch memory.
            self._take_time(plan, RING_GBPS)
        return plan

    def _pass_mapping(self, copier, plan, max_blocks):
        assert id(plan.route.source) in self._mapped
        self._take_time(plan, min(self.gbps, self.gbps_per_block * (max_blocks or 1024)))
        kind = "random" if plan.route.source.layers[0].name == "random" else "cache"
        if kind in self.damaged:
            dest = plan.route.descriptors[-1].dest
            address = dest.address + int(plan.runs[-1, 1]) // dest.page_tokens * dest.page_stride
            copier.write(address, copier.read(address, 1) ^ np.uint8(1))

    def _take_time(self, plan, gbps):
        self._now += int(plan.runs[:, 2].sum()) * plan.route.token_bytes / gbps / 1e9


class Engines(ExitStack):
    """Starts prefillers and decoders on one kind of memory: "cpu", "legacy" or "vmm"."""

    def __init__(self, memory, gpu_prefiller):
        super().__init__()
        self.device = "cpu" if memory == "cpu" else "cuda"
        self.prefiller = None
        self._child = gpu_prefiller

    def start_prefiller(self):
        if self.device == "cpu":
            self.prefiller = self.enter_context(Prefiller([GEOMETRY], options=OPTIONS))

    def start_decoder(self, **options):
        return self.enter_context(Decoder(GEOMETRY, self.device, **OPTIONS | options))

    def offer(self, tokens, blocks):
        name = os.urandom(8).hex()
        if self._child:
            return self._child.call("offer", name, tokens, blocks)
        return self.prefiller.offer(name, tokens, blocks)

    def hand_off(self, decoder):
        """Load some tokens, check every byte of the cache, and return the transport's name."""
        blocks = [9, 2, 30]
        ticket = self.offer(40, blocks)
        decoder.raw.fill_(0x5A)
        decoder.expected.fill_(0x5A)
        result = decoder.load("d", ticket, 40, [5, 6, 1])
        decoder.expect([GEOMETRY], blocks, [5, 6, 1], 40)
        assert result.error is None
        assert decoder.exact()
        return result.backend

    def first_contact(self):
        self.start_prefiller()
        return self.hand_off(self.start_decoder())


ON_A_GPU = [pytest.param(memory, marks=pytest.mark.gpu) for memory in ("legacy", "vmm")]


@pytest.fixture(scope="module", params=["cpu", *ON_A_GPU])
def way(request):
    """Give a kind of memory, and for a GPU a prefiller that has it, in another process."""
    if request.param == "cpu":
        yield "cpu", None
        return
    with Child(Prefiller, [GEOMETRY], "cuda", OPTIONS, request.param == "vmm") as child:
        yield request.param, child


@pytest.fixture(autouse=True)
def peer_access_allowed(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.delenv("NCCL_P2P_LEVEL", raising=False)


@pytest.fixture
def engines(way, monkeypatch):
    memory, child = way
    if memory == "cpu":
        map_host_memory(monkeypatch)
    with Engines(memory, child) as engines:
        yield engines


@pytest.fixture
def on_cpu(monkeypatch):
    map_host_memory(monkeypatch)
    with Engines("cpu", None) as engines:
        yield engines


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def pretend_released_prefiller(monkeypatch):
    """Make prefillers seem to be of the first release, which names no GPU."""
    real_receive = Connection.receive

    def receive(connection, expected):
        message = real_receive(connection, expected)
        if expected in (Hello, Export):  # A prefiller that ignores the name offers no trial.
            return message._replace(gpu=b"")
        return message

    monkeypatch.setattr(Connection, "receive", receive)


# Wrong bytes


def test_a_sound_mapping_on_one_gpu_needs_no_ring_and_has_no_limit(engines, monkeypatch, caplog):
    link = Link(monkeypatch)
    assert engines.first_contact() == "shm"
    assert link.ring_trials == 0
    assert link.load_limits == [0]
    assert not warnings(caplog)


@pytest.mark.parametrize("damaged", ["random", "cache"])
def test_one_wrong_bit_sends_loads_through_the_ring(engines, damaged, monkeypatch, caplog):
    pretend_other_gpu(monkeypatch)
    Link(monkeypatch).damaged = {damaged}
    assert engines.first_contact() == "shm-ring"
    (warning,) = warnings(caplog)
    assert "wrong bytes" in warning
    assert "IOMMU" in warning


def test_a_mapping_of_the_wrong_memory_is_not_used(engines, monkeypatch):
    """Every call succeeds, and each read gives what lies a little further on."""
    map_cache = cuda_ipc.map_cache

    def map_askew(*args):
        return map_cache(*args).moved(lambda address: address + 16)

    monkeypatch.setattr(cuda_ipc, "map_cache", map_askew)
    assert engines.first_contact() == "shm-ring"


def test_each_trial_has_new_bytes(engines, monkeypatch):
    digests = []
    check = trial.check_random_bytes

    def record(copier, mapped, digest, scratch):
        digests.append(digest)
        check(copier, mapped, digest, scratch)

    monkeypatch.setattr(trial, "check_random_bytes", record)
    engines.start_prefiller()
    for _ in range(3):
        assert engines.hand_off(engines.start_decoder()) == "shm"
    assert len(set(digests)) == 3


def test_a_decoder_that_stalls_in_its_trial_spoils_no_other(on_cpu, monkeypatch):
    link = Link(monkeypatch)
    on_cpu.start_prefiller()
    stalled = on_cpu.start_decoder()
    other = on_cpu.start_decoder()
    results = []

    def let_the_other_go_first():
        link.before_read = lambda: None
        results.append(on_cpu.hand_off(other))

    link.before_read = let_the_other_go_first
    assert on_cpu.hand_off(stalled) == "shm"
    assert results == ["shm"]


def test_a_trial_that_the_prefiller_cut_short_condemns_no_link(on_cpu, monkeypatch):
    link = Link(monkeypatch)
    on_cpu.start_prefiller()
    interrupted = on_cpu.start_decoder()
    other = on_cpu.start_decoder()

    def sleep_and_draw_new_bytes():
        link.before_read = lambda: None
        on_cpu.prefiller.connectors[0].suspend()
        on_cpu.prefiller.connectors[0].resume()
        on_cpu.hand_off(other)

    link.before_read = sleep_and_draw_new_bytes
    assert "hung up" in interrupted.load("d", on_cpu.offer(9, [1]), 9, [1]).error
    assert on_cpu.hand_off(interrupted) == "shm"


@pytest.mark.parametrize(("damaged", "backend"), [({"cache"}, "shm-ring"), (set(), "shm")])
def test_a_link_is_judged_once(on_cpu, damaged, backend, monkeypatch):
    link = Link(monkeypatch)
    link.damaged = damaged
    monkeypatch.setattr(cuda_ipc, "gpu_id", lambda: b"the decoder's")
    decoder = on_cpu.start_decoder()
    monkeypatch.setattr(cuda_ipc, "gpu_id", lambda: b"the prefillers'")
    for _ in range(2):
        on_cpu.start_prefiller()
        assert on_cpu.hand_off(decoder) == backend
        link.damaged = set()
    assert link.ring_trials == 1


def test_a_block_that_is_written_during_the_comparison_is_no_fault(on_cpu, monkeypatch):
    pretend_other_gpu(monkeypatch)
    link = Link(monkeypatch)
    on_cpu.start_prefiller()
    first_block = on_cpu.prefiller.raws[0][:64]
    link.before_read = lambda: first_block.add_(1)
    assert on_cpu.hand_off(on_cpu.start_decoder()) == "shm"


# Speed


def test_the_ring_is_kept_if_it_is_faster(engines, monkeypatch, caplog):
    pretend_other_gpu(monkeypatch)
    Link(monkeypatch).gbps = 2
    assert engines.first_contact() == "shm-ring"
    (warning,) = warnings(caplog)
    assert "moved 10 GB/s that way, and only 2 GB/s from GPU to GPU" in warning


@pytest.mark.parametrize(("gbps", "blocks"), [(25, 16), (330, 32), (400, 64), (9000, 128)])
def test_another_gpu_gets_the_thread_blocks_that_its_link_needs(engines, gbps, blocks, monkeypatch):
    pretend_other_gpu(monkeypatch)
    link = Link(monkeypatch)
    link.gbps = gbps
    assert engines.first_contact() == "shm"
    assert link.load_limits == [blocks]


@pytest.mark.parametrize("other_gpu", [False, True])
def test_the_limit_reaches_the_kernel(engines, other_gpu, monkeypatch, caplog):
    """No clock is replaced here, and the GPU's own memory must beat the ring."""
    if engines.device == "cpu":
        pytest.skip("needs a kernel")
    if other_gpu:
        pretend_other_gpu(monkeypatch)
        monkeypatch.setattr(trial, "BLOCK_LIMITS", (8,))
    decoder = engines.start_decoder()
    began = time.perf_counter()
    assert engines.hand_off(decoder) == "shm", caplog.text
    print(f"first contact took {time.perf_counter() - began:.3f} s: {caplog.messages}")
    grids = []
    real_call = driver.call

    def spy(name, *args):
        if name == "cuLaunchKernel":
            grids.append(args[1])
        real_call(name, *args)

    monkeypatch.setattr(driver, "call", spy)
    ticket = engines.offer(1024, range(64))
    assert decoder.load("d", ticket, 1024, range(64)).backend == "shm"
    assert grids == [8 if other_gpu else 96]


# Settings and shortages


@pytest.mark.parametrize("setting", ["NCCL_P2P_DISABLE=1", "NCCL_P2P_LEVEL=LOC"])
@pytest.mark.parametrize("side", ["prefiller", "decoder"])
def test_another_gpu_is_never_mapped_if_peer_access_is_off(
    on_cpu, setting, side, monkeypatch, caplog
):
    monkeypatch.setenv(*setting.split("="))
    unaffected = SimpleNamespace(**vars(trial) | {"peer_access_is_off": lambda: False})
    monkeypatch.setattr(importer if side == "prefiller" else exporter, "trial", unaffected)
    assert on_cpu.first_contact() == "shm"

    pretend_other_gpu(monkeypatch)
    monkeypatch.delattr(cuda_ipc, "map_cache")
    assert on_cpu.first_contact() == "shm-ring"
    (warning,) = warnings(caplog)
    assert f"the {side} has peer access turned off by NCCL_P2P_DISABLE" in warning


@pytest.mark.gpu
def test_a_full_gpu_falls_back_to_the_ring(monkeypatch, caplog):
    free_bytes = iter([1 << 30, 1 << 30])  # These are for the copier, which has no fallback.
    monkeypatch.setattr(driver, "free_memory", lambda: next(free_bytes, 0))
    with (
        Child(Prefiller, [GEOMETRY], "cuda", OPTIONS) as child,
        Engines("legacy", child) as engines,
    ):
        assert engines.first_contact() == "shm-ring"
    (warning,) = warnings(caplog)
    assert "it has 0 MiB free" in warning


# The first release


@pytest.mark.parametrize(("damaged", "backend"), [(set(), "shm"), ({"cache"}, "shm-ring")])
def test_a_released_prefiller_is_checked_against_its_ring(on_cpu, damaged, backend, monkeypatch):
    pretend_released_prefiller(monkeypatch)
    link = Link(monkeypatch)
    link.damaged = damaged
    link.gbps = 9000  # It is on the same GPU.
    assert on_cpu.first_contact() == backend
    assert link.load_limits == ([] if damaged else [0])


def test_a_released_prefiller_whose_cache_seems_empty_proves_nothing(on_cpu, monkeypatch, caplog):
    pretend_released_prefiller(monkeypatch)
    on_cpu.start_prefiller()
    on_cpu.prefiller.raws[0].zero_()
    ticket = on_cpu.prefiller.offer("p", 9, [1])
    assert on_cpu.start_decoder().load("d", ticket, 9, [1]).backend == "shm-ring"
    assert "too old to offer a trial" in caplog.text


# The end of a prefiller


def close_prefiller(engines):
    """Close the prefiller and drop its cache. Return whether that freed the cache."""
    cache = weakref.ref(engines.prefiller.caches.pop())
    engines.prefiller.close()
    engines.prefiller.connectors.clear()
    gc.collect()
    return cache() is None


def test_a_refusal_that_is_never_read_does_not_keep_a_mapping_in_use(on_cpu, monkeypatch):
    """A prefiller that sleeps leaves its old memory mapped, and only a hang-up shows that."""
    real_receive = Connection.receive

    def run_out_of_memory(connection, expected):
        message = real_receive(connection, expected)
        if expected is TrialDone:
            raise MemoryError
        return message

    on_cpu.start_prefiller()
    decoder = on_cpu.start_decoder()
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "receive", run_out_of_memory)
        decoder.load("d", on_cpu.offer(9, [1]), 9, [1])  # This races with the refusal.
        on_cpu.prefiller.connectors[0].suspend()
    assert decoder.load("d", on_cpu.offer(9, [1]), 9, [1]).cause == Cause.NO_TRANSPORT
    on_cpu.prefiller.connectors[0].resume()
    assert on_cpu.hand_off(decoder) == "shm"


def test_a_prefiller_frees_its_cache_only_after_the_decoder_has_unmapped_it(on_cpu, monkeypatch):
    unmapped = threading.Event()

    def unmap_slowly():
        time.sleep(0.05)
        unmapped.set()

    def map_cache(cache, allocations, fds, stack):
        stack.callback(unmap_slowly)
        return cache

    monkeypatch.setattr(cuda_ipc, "map_cache", map_cache)
    assert on_cpu.first_contact() == "shm"
    on_cpu.prefiller.connectors[0].close()
    assert unmapped.is_set()
    assert close_prefiller(on_cpu)


def test_a_prefiller_keeps_its_cache_for_a_decoder_that_is_frozen(on_cpu, monkeypatch, caplog):
    thawed = threading.Event()

    def map_cache(cache, allocations, fds, stack):
        stack.callback(thawed.wait, 30)
        return cache

    monkeypatch.setattr(cuda_ipc, "map_cache", map_cache)
    monkeypatch.setitem(OPTIONS, "timeout", 1)
    assert on_cpu.first_contact() == "shm"
    freed = close_prefiller(on_cpu)
    thawed.set()
    assert not freed
    assert "stays allocated" in caplog.text


def test_a_prefiller_keeps_its_cache_for_a_released_decoder(on_cpu):
    on_cpu.start_prefiller()
    rank = on_cpu.prefiller.connectors[0]._rank
    address = on_cpu.prefiller.connectors[0].endpoint.addresses["shm"]
    connection = Connection.dial(address, rank.secret, timeout=4)
    del rank
    connection.send(Hello(map_gpu=True))
    assert connection.receive(Export).allocations
    connection.close()
    assert not close_prefiller(on_cpu)


@pytest.mark.gpu
def test_a_prefiller_on_a_gpu_waits_for_the_decoder_to_unmap(monkeypatch):
    closed_handles = []
    real_call = driver.call

    def spy(name, *args):
        real_call(name, *args)
        if name == "cuIpcCloseMemHandle":
            closed_handles.append(args)

    monkeypatch.setattr(driver, "call", spy)
    with (
        Child(Prefiller, [GEOMETRY], "cuda", OPTIONS | {"timeout": 30}) as child,
        Engines("legacy", child) as engines,
    ):
        assert engines.first_contact() == "shm"
        child.call("close")
        assert len(closed_handles) == 2  # They are the cache's and the trial's.

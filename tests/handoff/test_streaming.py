"""KV that is read while its prefill runs: what arrives when, and how such a load ends."""

import logging
import os
import signal
import threading
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import kvconn
from kvconn.cache.groups import layer_groups
from kvconn.cli.child import Child
from kvconn.errors import Cause
from kvconn.handoff.control import ControlClient
from kvconn.handoff.protocol import streams
from kvconn.handoff.protocol.tickets import Table
from kvconn.handoff.session import pool
from kvconn.handoff.transports.tcp.transport import TcpReader
from tests.helpers.caches import Geometry, naive_copy
from tests.helpers.hybrid import DEST_TABLES, SOURCE_TABLES, TOKENS, Hybrid, expect_load
from tests.helpers.peers import Decoder, read_in_place, until
from tests.helpers.streams import StreamingPrefiller, claim_stream
from tests.helpers.transports import TCP, WAYS, released, sharded, ways

LAYERS = ("a", "b", "c", "d")  # So few that each is a layer group.
SHAPE = Geometry(layers=LAYERS, blocks=16)
LAYER_BYTES = 256  # For one token.
SOURCE_BLOCKS = [7, 2, 9, 4]
DEST_BLOCKS = [3, 11, 0, 8]
PROMPT = 50
TIMEOUT = 0.4
PATIENT = {"timeout": 120}  # With this, only news can wake a load before its test has failed.


@pytest.fixture
def prefiller():
    with StreamingPrefiller([SHAPE], options=TCP) as prefiller:
        yield prefiller


@pytest.fixture
def decoder():
    with Decoder(SHAPE, **TCP, **PATIENT) as decoder:
        yield decoder


def start_stream(prefiller, decoder, name="r", blocks=DEST_BLOCKS):
    address = prefiller.announce(name, PROMPT)
    decoder.start(claim_stream(decoder, name, address, PROMPT, blocks))


def await_layers(decoder, layers, tokens):
    """Wait until these layers of the decoder have the first tokens, and nothing else is changed."""
    source, _ = SHAPE.build(0)
    source = kvconn.KVCache({name: source.layers[name] for name in layers})
    naive_copy([source], SOURCE_BLOCKS, SHAPE.over(decoder.expected), DEST_BLOCKS, tokens)
    until(decoder.exact)


def stream_first_step(prefiller, decoder):
    start_stream(prefiller, decoder)
    prefiller.step("r", SOURCE_BLOCKS, 0, 20)
    await_layers(decoder, LAYERS, 20)


def claim_anyway(decoder, name, address):
    """Return a load with an unfinished ticket, even where the scheduler would wait for the end."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvconn.handoff.protocol.compatibility.can_map", lambda ranks: False)
        return claim_stream(decoder, name, address, PROMPT, DEST_BLOCKS)


def count_reads(monkeypatch, before=lambda: None):
    """Return a list that gets the ranges of each read over tcp."""
    reads = []
    real_submit = TcpReader.submit

    def submit(reader, ranges, after):
        reads.append(ranges)
        before()
        return real_submit(reader, ranges, after)

    monkeypatch.setattr(TcpReader, "submit", submit)
    return reads


# What arrives when.


def check_stream(prefiller, decoder, backend):
    """Stream two steps. `prefiller` calls a method of a StreamingPrefiller by its name."""
    decoder.start(claim_anyway(decoder, "r", prefiller("announce", "r", PROMPT)))
    prefiller("await_decoder")
    arrives_early = backend != "shm"
    for start, stop in (0, 20), (20, PROMPT):
        prefiller("begin_step", "r", SOURCE_BLOCKS, start, stop)
        for layers in ("a",), ("b", "c"):
            prefiller("write", layers)
            if arrives_early:
                await_layers(decoder, layers, stop)
        prefiller("write", ("d",), False)
        prefiller("end_step")
        if arrives_early:
            await_layers(decoder, ("d",), stop)
    assert not decoder.connector.poll(timeout=0.05), "a load ended before its prefill"
    assert decoder.exact()

    prefiller("finish", "r", PROMPT, SOURCE_BLOCKS)
    (result,) = decoder.finish()
    assert (result.error, result.backend) == (None, backend)
    assert result.nbytes == PROMPT * len(LAYERS) * LAYER_BYTES
    assert result.streamed_bytes == (result.nbytes if arrives_early else 0)
    decoder.expect([SHAPE], SOURCE_BLOCKS, DEST_BLOCKS, PROMPT)
    assert decoder.exact()


@pytest.mark.parametrize(
    ("options", "backend"),
    [(TCP, "tcp"), ({}, "shm-ring"), ({"backend": "shm"}, "shm-ring"), ({}, "shm")],
    ids=["tcp", "ring", "ring without a port", "mapping"],
)
def test_kv_arrives_layer_by_layer_and_step_by_step(options, backend, monkeypatch):
    if backend == "shm":
        read_in_place(monkeypatch)
    with (
        StreamingPrefiller([SHAPE], options=options) as prefiller,
        Decoder(SHAPE, **options, **PATIENT) as decoder,
    ):
        check_stream(lambda method, *args: getattr(prefiller, method)(*args), decoder, backend)
        assert until(prefiller.ended) == ["r"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ways(*[name for name in WAYS if name != "cpu"]))
def test_kv_streams_between_processes(name):
    way = WAYS[name]
    with (
        Child(StreamingPrefiller, [SHAPE], way.source, way.options, way.vmm) as prefiller,
        way.decoder(SHAPE, timeout=20) as decoder,
    ):
        check_stream(prefiller.call, decoder, way.backend)
        assert released(prefiller, "r")


@pytest.mark.parametrize("options", [TCP, TCP | {"compress": True}, {}], ids=["tcp", "zip", "ring"])
@pytest.mark.parametrize("start", [0, 24])
def test_engines_may_differ_and_the_decoder_may_have_a_prefix(options, start, device):
    model = Geometry(layers=LAYERS, heads=4, widths=(256, 256), blocks=16)
    sources = sharded(model, tp=2, stages=[LAYERS[:1], LAYERS[1:]])
    dest = replace(model, form="separate", layout="BHLNC", block_size=24)
    options = options | {"map_gpu": False}
    with (
        StreamingPrefiller(sources, device, options) as prefiller,
        Decoder(dest, device, **options, **PATIENT) as decoder,
    ):
        address = prefiller.announce("r", PROMPT)
        decoder.start(claim_stream(decoder, "r", address, PROMPT, DEST_BLOCKS, start))
        for step_start, stop in (0, 10), (10, 37):
            prefiller.step("r", SOURCE_BLOCKS, step_start, stop)
        decoder.expect(sources, SOURCE_BLOCKS, DEST_BLOCKS, 37, start)
        until(decoder.exact)
        prefiller.write_everything()
        prefiller.finish("r", PROMPT, SOURCE_BLOCKS)
        (result,) = decoder.finish()
        assert result.error is None
        assert result.streamed_bytes == result.nbytes * (37 - start) // (PROMPT - start)
        decoder.expect(sources, SOURCE_BLOCKS, DEST_BLOCKS, PROMPT, start)
        assert decoder.exact()


def test_windows_states_and_a_partial_page_wait_for_the_end():
    with (
        StreamingPrefiller([Hybrid()], options=TCP) as prefiller,
        Decoder(Hybrid(), **TCP, **PATIENT) as decoder,
    ):
        address = prefiller.announce("r", TOKENS)
        load = claim_stream(decoder, "r", address, TOKENS, DEST_TABLES)
        prefiller.begin_step("r", SOURCE_TABLES, 0, TOKENS)
        prefiller.write_everything()
        prefiller.end_step()
        decoder.start(load)
        last_whole_page = DEST_TABLES[0][TOKENS // 16 - 1]
        packed = decoder.cache.layers["packed"].tensors[0][last_whole_page]
        written = prefiller.caches[0].layers["packed"].tensors[0][SOURCE_TABLES[0][17]]
        until(lambda: torch.equal(packed, written))

        prefiller.finish("r", TOKENS, SOURCE_TABLES)
        (result,) = decoder.finish()
        assert result.error is None
        assert result.streamed_bytes == TOKENS * 32 + TOKENS // 16 * 132
        expect_load(decoder, 0)
        assert decoder.exact()


def test_a_layer_group_waits_for_all_of_its_layers():
    shape = replace(SHAPE, layers=tuple(f"layer {index}" for index in range(32)))
    with StreamingPrefiller([shape], options=TCP) as prefiller, Decoder(shape, **TCP) as decoder:
        first, (skipped, signalled), *_ = layer_groups(prefiller.caches[0].spec)
        start_stream(prefiller, decoder)
        prefiller.await_decoder()
        prefiller.begin_step("r", SOURCE_BLOCKS, 0, PROMPT)
        prefiller.write([signalled])
        prefiller.signal([signalled, "a layer that the cache lacks"])
        prefiller.write(first)
        until(lambda: not decoder.exact())
        prefiller.end_step(written=False)  # The step is cut short, and `skipped` is not written.
        prefiller.signal([skipped])
        time.sleep(0.05)

        prefiller.write_everything()
        prefiller.finish("r", PROMPT, SOURCE_BLOCKS)
        (result,) = decoder.finish()
        assert result.streamed_bytes == PROMPT * LAYER_BYTES
        decoder.expect([shape], SOURCE_BLOCKS, DEST_BLOCKS, PROMPT)
        assert decoder.exact()


@pytest.mark.gpu
def test_a_graph_capture_records_nothing():
    with StreamingPrefiller([SHAPE], "cuda", TCP) as prefiller:
        prefiller.announce("r", PROMPT)
        prefiller.begin_step("r", SOURCE_BLOCKS, 0, PROMPT)
        prefiller.servers[0]._connections = 1  # A real decoder would use the GPU in the capture.
        counter = torch.zeros(1, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter += 1
            prefiller.signal(LAYERS)
            prefiller.end_step()
        graph.replay()
        assert counter.item() == 1
        assert not prefiller.servers[0]._streams._open


# How a stream ends.


def test_a_load_that_starts_after_the_end_reads_it_all(prefiller, decoder):
    load = claim_stream(decoder, "r", prefiller.announce("r", PROMPT), PROMPT, DEST_BLOCKS)
    prefiller.step("r", SOURCE_BLOCKS, 0, PROMPT)
    prefiller.finish("r", PROMPT, SOURCE_BLOCKS)
    decoder.start(load)
    (result,) = decoder.finish()
    assert result.error is None
    decoder.expect([SHAPE], SOURCE_BLOCKS, DEST_BLOCKS, PROMPT)
    assert decoder.exact()


def test_the_end_is_noticed_before_the_ranks_hear_of_it(prefiller, decoder):
    start_stream(prefiller, decoder)
    prefiller.step("r", SOURCE_BLOCKS, 0, PROMPT)
    await_layers(decoder, LAYERS, PROMPT)
    time.sleep(0.02)
    prefiller.finish("r", PROMPT, SOURCE_BLOCKS, tell_ranks=False)
    (result,) = decoder.connector.poll(timeout=10)
    assert result.error is None


def test_a_preemption_fails_the_load(prefiller, decoder):
    stream_first_step(prefiller, decoder)
    prefiller.preempt("r")
    (result,) = decoder.connector.poll(timeout=10)
    assert result.cause is Cause.LEASE_OVER


@pytest.mark.parametrize("when", ["in a step", "in the ticket"])
def test_other_blocks_than_were_streamed_fail_the_load(prefiller, decoder, when):
    stream_first_step(prefiller, decoder)
    other_blocks = [7, 1, 9, 4]
    if when == "in a step":
        prefiller.step("r", other_blocks, 20, 40)
    else:
        prefiller.finish("r", PROMPT, other_blocks)
    (result,) = decoder.connector.poll(timeout=10)
    assert "other blocks" in result.error


def test_a_ticket_with_fewer_tokens_than_were_granted_fails_the_load(prefiller, decoder):
    load = claim_stream(decoder, "r", prefiller.announce("r", PROMPT), PROMPT, DEST_BLOCKS)
    decoder.start(replace(load, grant=replace(load.grant, tokens=PROMPT + 1)))
    prefiller.finish("r", PROMPT, SOURCE_BLOCKS)
    (result,) = decoder.finish()
    assert "granted" in result.error


@pytest.mark.slow
def test_a_stream_outlasts_the_timeout_but_not_a_stall(prefiller, monkeypatch):
    monkeypatch.setattr("kvconn.handoff.protocol.loading.TIMEOUTS_PER_STALL", 4)
    with Decoder(SHAPE, **TCP, timeout=0.2) as decoder:
        start_stream(prefiller, decoder)
        for start in range(3):
            assert not decoder.connector.poll(timeout=0.3)
            prefiller.step("r", SOURCE_BLOCKS, start, start + 1)
        (result,) = decoder.finish()
    assert result.cause is Cause.TIMEOUT
    assert "stalled" in result.error


@pytest.mark.slow
@pytest.mark.parametrize("end", ["finish", "cancel", "silence"])
def test_an_engine_with_its_own_timeout_may_stall_while_it_answers(monkeypatch, end):
    monkeypatch.setattr("kvconn.handoff.protocol.loading.TIMEOUTS_PER_STALL", 1)
    monkeypatch.setattr(kvconn, "Producer", partial(kvconn.Producer, has_own_timeout=True))
    options = TCP | {"timeout": TIMEOUT, "lease": 1}
    with (
        StreamingPrefiller([SHAPE], options=options) as prefiller,
        Decoder(SHAPE, **options) as decoder,
    ):
        stream_first_step(prefiller, decoder)
        assert not decoder.connector.poll(timeout=options["lease"] + 2 * TIMEOUT)
        if end == "finish":
            prefiller.step("r", SOURCE_BLOCKS, 20, PROMPT)
            prefiller.finish("r", PROMPT, SOURCE_BLOCKS)
            await_layers(decoder, LAYERS, PROMPT)
        elif end == "cancel":
            decoder.connector.cancel("r")
        else:
            monkeypatch.setattr(prefiller.producer._announcements, "handle", lambda *_: None)
        (result,) = decoder.finish()
    if end == "finish":
        assert result.error is None
    elif end == "cancel":
        assert "cancelled" in result.error
    else:
        assert result.cause is Cause.TIMEOUT


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_dead_or_frozen_prefiller_fails_the_load(fault):
    with (
        Child(StreamingPrefiller, [SHAPE], "cpu", TCP) as prefiller,
        Decoder(SHAPE, **TCP, timeout=TIMEOUT) as decoder,
    ):
        address = prefiller.call("announce", "r", PROMPT)
        decoder.start(claim_stream(decoder, "r", address, PROMPT, DEST_BLOCKS))
        prefiller.call("step", "r", SOURCE_BLOCKS, 0, 20)
        await_layers(decoder, LAYERS, 20)
        os.kill(prefiller.process.pid, fault)
        (result,) = decoder.finish()
        os.kill(prefiller.process.pid, signal.SIGKILL)
    assert result.cause in (Cause.TIMEOUT, Cause.CONNECTION, Cause.NO_TRANSPORT)
    assert "stalled" not in result.error


def test_a_prefiller_that_stops_in_the_middle_of_a_message_delays_no_other(prefiller, decoder):
    with StreamingPrefiller([SHAPE], options=TCP) as stopped:
        start_stream(stopped, decoder, "stopped", blocks=[12, 13, 14, 15])
        stopped.await_decoder()
        followers_by_lease = stopped.servers[0]._followers
        (lease,) = followers_by_lease
        (follower,) = followers_by_lease[lease]
        message = follower.connection.frame(streams.Progress(lease))
        follower.connection.write(message[:-1])

        stream_first_step(prefiller, decoder)
        prefiller.step("r", SOURCE_BLOCKS, 20, PROMPT)
        await_layers(decoder, LAYERS, PROMPT)


def test_a_stream_goes_on_over_new_connections(prefiller, decoder):
    stream_first_step(prefiller, decoder)
    (listener,) = prefiller.connectors[0].transports._listeners
    with listener._changed:
        listener._peers.hang_up_on_all()
    prefiller.step("r", SOURCE_BLOCKS, 20, PROMPT)
    await_layers(decoder, LAYERS, PROMPT)
    prefiller.finish("r", PROMPT, SOURCE_BLOCKS)
    (result,) = decoder.finish()
    assert (result.error, result.streamed_bytes) == (None, result.nbytes)


def test_suspending_fails_a_waiting_load_and_resuming_allows_the_next(prefiller, decoder):
    stream_first_step(prefiller, decoder)
    decoder.connector.suspend()
    (result,) = decoder.connector.poll()
    assert result.cause is Cause.CONNECTION
    assert "kvconn-follow" not in {thread.name for thread in threading.enumerate()}

    decoder.connector.resume()
    start_stream(prefiller, decoder, "next")
    prefiller.step("next", SOURCE_BLOCKS, 0, PROMPT)
    await_layers(decoder, LAYERS, PROMPT)


# What a stream costs.


def test_waiting_streams_hold_up_no_other_load_and_no_thread(prefiller, decoder):
    names = [f"stream {index}" for index in range(3 * pool.THREADS)]
    for name in names:
        start_stream(prefiller, decoder, name)
    prefiller.write_everything()
    ticket = prefiller.offer("finished", PROMPT, SOURCE_BLOCKS)
    assert decoder.load("finished", ticket, PROMPT, DEST_BLOCKS).error is None
    sessions = decoder.connector._sessions
    until(lambda: sessions._pool._workers == 0)

    for name in names:
        prefiller.finish(name, PROMPT, SOURCE_BLOCKS)
    assert [result.error for result in decoder.finish(len(names))] == [None] * len(names)
    assert not sessions._following._subscriptions
    until(lambda: not prefiller.servers[0]._followers)


def test_layers_get_fences_only_for_a_decoder_and_enough_kv(prefiller, decoder, monkeypatch):
    (server,) = prefiller.servers
    fences = []
    monkeypatch.setattr(server, "_record_fence", lambda step, groups: fences.append(groups))

    def fences_of_step(name):
        fences.clear()
        prefiller.begin_step(name, SOURCE_BLOCKS, 0, PROMPT)
        prefiller.signal(LAYERS)
        prefiller.end_step()
        return fences

    prefiller.signal(LAYERS)
    prefiller.end_step()
    assert fences == []
    prefiller.announce("alone", PROMPT)
    assert fences_of_step("alone") == [None]
    start_stream(prefiller, decoder)
    prefiller.await_decoder()
    server._min_fence_bytes = 2 * PROMPT * LAYER_BYTES
    assert fences_of_step("r") == [[0, 1], [2, 3], None]


class SlowDevice:
    """Stands in for a GPU, whose fences pass only when a test says so."""

    def __init__(self):
        self.fences = []

    def fence(self):
        has_passed = threading.Event()
        self.fences.append(has_passed)
        return SimpleNamespace(passed=has_passed.is_set, synchronize=lambda: has_passed.wait(20))

    def catch_up(self):
        for has_passed in self.fences:
            has_passed.set()


@pytest.mark.parametrize(
    ("layers_run", "reported"),
    [("", "while queuing"), ("a", "once queued"), ("abc", "with the step")],
)
def test_layers_are_reported_early_only_behind_a_backlog(
    prefiller, decoder, layers_run, reported, monkeypatch
):
    (server,) = prefiller.servers
    device = SlowDevice()
    server._needs_backlog = True
    monkeypatch.setattr(server._copier, "fence", device.fence)
    reads = count_reads(monkeypatch)
    start_stream(prefiller, decoder)
    prefiller.await_decoder()
    prefiller.begin_step("r", SOURCE_BLOCKS, 0, PROMPT)
    for layer in LAYERS:
        prefiller.write([layer])
        if layer in layers_run:
            device.fences[-1].set()
    device.fences[0].set()

    def check_reads(now):
        if reported == now:
            await_layers(decoder, ["a"], PROMPT)
        else:
            time.sleep(0.05)
        return bool(reads)

    assert check_reads("while queuing") == (reported == "while queuing")
    prefiller.end_step()
    assert check_reads("once queued") == (reported != "with the step")
    device.catch_up()
    await_layers(decoder, LAYERS, PROMPT)
    assert (len(reads) == 1) == (reported == "with the step")


@pytest.mark.gpu
@pytest.mark.parametrize("cycles", [0, 1_000_000_000], ids=["no backlog", "backlog"])
def test_a_backlog_is_seen_on_a_gpu(cycles):
    with StreamingPrefiller([SHAPE], "cuda", TCP) as prefiller:
        (server,) = prefiller.servers
        server._needs_backlog = True
        server._connections = 1
        prefiller.announce("r", PROMPT)
        prefiller.begin_step("r", SOURCE_BLOCKS, 0, PROMPT)
        torch.cuda._sleep(cycles)
        for layer in "abc":
            prefiller.signal([layer])
            time.sleep(0.02)
        assert server._step.holds_back == (cycles == 0)
        prefiller.end_step()


def test_rows_that_are_written_are_read_without_asking_first(prefiller, decoder, monkeypatch):
    """The prefill ends during the first read, and the load then needs one read and one CHECK."""
    asks = []
    real_ask = ControlClient.ask

    def ask(client, address, request, seconds):
        asks.append(request)
        return real_ask(client, address, request, seconds)

    def end_prefill():
        (subscription,) = decoder.connector._sessions._following._subscriptions
        if not subscription.latest[0].ended:
            prefiller.step("r", SOURCE_BLOCKS, 20, PROMPT)
            until(lambda: subscription.latest[0].tokens == PROMPT)
            prefiller.finish("r", PROMPT, SOURCE_BLOCKS)
            until(lambda: subscription.latest[0].ended)

    monkeypatch.setattr(ControlClient, "ask", ask)
    reads = count_reads(monkeypatch, before=end_prefill)
    load = claim_stream(decoder, "r", prefiller.announce("r", PROMPT), PROMPT, DEST_BLOCKS)
    prefiller.step("r", SOURCE_BLOCKS, 0, 20)
    decoder.start(load)
    (result,) = decoder.finish()
    assert result.streamed_bytes == 20 * len(LAYERS) * LAYER_BYTES
    await_layers(decoder, LAYERS, PROMPT)
    assert len(reads) == 2
    assert [request.describe for request in asks] == [True, False]


def test_a_rank_remembers_only_so_many_streams(monkeypatch):
    monkeypatch.setattr(streams, "MAX_OPEN_STREAMS", 2)
    monkeypatch.setattr(streams, "MAX_ENDED_STREAMS", 2)
    rules = streams.Streams(Hybrid().build(0)[0].spec.groups[:1], layer_groups=1)
    for lease in b"a", b"b", b"c":
        rules.mark_step(streams.StreamStep(lease, 1, (Table.pack(0, [5]),)), seconds=1)
        rules.end(lease.upper())
    known = [lease for lease in b"a b c A B C".split() if rules.progress(lease)]
    assert known == [b"b", b"c", b"B", b"C"]


@pytest.mark.parametrize(("prefill_seconds", "warnings"), [(0, 1), (0.2, 0)])
def test_a_slow_link_is_reported_once(
    prefiller, decoder, prefill_seconds, warnings, monkeypatch, caplog
):
    monkeypatch.setattr("kvconn.handoff.session.turns.MIN_JUDGED_BYTES", 0)
    count_reads(monkeypatch, before=lambda: time.sleep(0.05))
    prefiller.write_everything()
    for name in "abcde"[: 3 + 2 * warnings]:
        decoder.raw.zero_()
        start_stream(prefiller, decoder, name)
        prefiller.begin_step(name, SOURCE_BLOCKS, 0, PROMPT)
        time.sleep(prefill_seconds)
        prefiller.end_step()
        until(decoder.raw.any)
        prefiller.finish(name, PROMPT, SOURCE_BLOCKS)
        assert decoder.finish()[0].error is None
    warned = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert ["tcp carries KV at" in record.getMessage() for record in warned] == [True] * warnings

"""Compression over tcp: who turns it on, what crosses the wire, and when it pays."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvconn import cli
from kvconn.cli.bench.relay import Relay
from kvconn.copy import driver
from kvconn.handoff.transports.tcp import compression
from kvconn.handoff.transports.tcp.bounce import Bounce
from kvconn.handoff.transports.tcp.stream import ChunkHeader
from kvconn.net import sockets
from kvconn.net.connection import Connection
from tests.helpers.caches import Geometry, naive_copy
from tests.helpers.exponents import tame
from tests.helpers.peers import Decoder, Prefiller, call_hooks, until
from tests.helpers.transports import FaultyNetwork

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=48)
TOKENS = 701
SOURCE_BLOCKS = range(44)
DEST_BLOCKS = range(47, 3, -1)
DEVICES = [
    ("cpu", "cpu"),
    pytest.param("cuda", "cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", "cpu", marks=pytest.mark.gpu),
    pytest.param("cpu", "cuda", marks=pytest.mark.gpu),
]


class CountingPair(ExitStack):
    """A prefiller and a decoder over tcp, with a count of the bytes that each load receives.

    `compress` gives that option for the prefiller and for the decoder. The prefiller starts with KV
    that shrinks.
    """

    def __init__(
        self, monkeypatch, compress=(True, True), source="cpu", dest="cpu", shape=SHAPE, **options
    ):
        super().__init__()
        options["backend"] = "tcp"
        prefiller_options = options | {"compress": compress[0]}
        self.prefiller = self.enter_context(Prefiller([SHAPE], source, prefiller_options))
        self.decoder = self.enter_context(Decoder(shape, dest, compress=compress[1], **options))
        self.random_kv = self.prefiller.raws[0].clone()
        self._poison = self.decoder.raw.clone()
        self._loads = 0
        self._received = []
        self.set_kv(tame(self.random_kv))

        # Bytes are counted as they are read, since a prefiller may write on after a load fails.
        read_into = Connection.read_into

        def counting_read_into(connection, buffer):
            self._received.append(len(buffer))
            read_into(connection, buffer)

        monkeypatch.setattr(Connection, "read_into", counting_read_into)

    def set_kv(self, raw):
        """Replace the prefiller's cache, and what the decoder expects."""
        self.prefiller.raws[0].copy_(raw)
        expected = self.decoder.geometry.over(self.decoder.expected)
        naive_copy([SHAPE.over(raw.cpu())], SOURCE_BLOCKS, expected, DEST_BLOCKS, TOKENS)

    def claim(self):
        """Poison the decoder's cache, and return a new load."""
        self._loads += 1
        self.decoder.raw.copy_(self._poison)
        self._received.clear()
        ticket = self.prefiller.offer(str(self._loads), TOKENS, SOURCE_BLOCKS)
        return self.decoder.claim("d", ticket, TOKENS, DEST_BLOCKS)

    def load(self):
        self.decoder.start(self.claim())
        (result,) = self.decoder.finish()
        return result

    def shrank(self, result):
        """Check that a load was exact, and return whether it was smaller on the wire."""
        assert result.error is None
        assert self.decoder.exact()
        return sum(self._received) < 0.8 * result.nbytes

    def next_load_shrinks(self):
        return self.shrank(self.load())


@pytest.mark.parametrize(("source", "dest"), DEVICES)
@pytest.mark.parametrize("ring_size", ["128MiB", "300KiB"])
def test_compressed_chunks_arrive_exactly(monkeypatch, source, dest, ring_size):
    shard = replace(SHAPE, form="separate", heads=3, first_head=1, total_heads=4, block_size=24)
    options = {"ring_size": ring_size, "tcp_sockets": 3}
    with CountingPair(monkeypatch, source=source, dest=dest, shape=shard, **options) as pair:
        assert pair.next_load_shrinks()


@pytest.mark.parametrize(
    ("prefiller", "decoder", "shrinks", "logged"),
    [
        ("auto", "TRUE", True, ", compressed"),
        (True, "auto", True, ", compressed"),
        (False, True, False, "the prefiller has that off"),
        (True, "off", False, "the decoder has that off"),
        ("auto", "auto", False, "compression is tried below 0.15 GB/s"),
    ],
)
def test_either_end_turns_it_on_and_either_off(
    monkeypatch, caplog, prefiller, decoder, shrinks, logged
):
    caplog.set_level(logging.INFO, "kvconn")
    with CountingPair(monkeypatch, compress=(prefiller, decoder)) as pair:
        assert pair.next_load_shrinks() is shrinks
    (line,) = caplog.messages
    assert logged in line


def test_kv_that_does_not_shrink_goes_raw_and_is_seldom_tried(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    # The back-off counts reads, so each load must be one slice.
    monkeypatch.setattr("kvconn.handoff.protocol.sharing.MIN_SLICE_BYTES", 1 << 30)
    gather = Bounce.compress
    gathers = []

    def counting_gather(*args):
        gathers.append(args)
        return gather(*args)

    monkeypatch.setattr(Bounce, "compress", counting_gather)
    tried = []
    with CountingPair(monkeypatch, source=device, dest=device) as pair:
        pair.set_kv(pair.random_kv)
        for _ in range(7):
            gathers.clear()
            assert not pair.next_load_shrinks()
            tried.append(bool(gathers))
        pair.set_kv(tame(pair.random_kv))
        assert pair.next_load_shrinks()
    assert tried == [True, False, True, False, False, False, False]
    assert caplog.text.count("is off: the KV does not shrink") == 1


@pytest.mark.parametrize(
    "offset",
    [
        pytest.param(1, marks=pytest.mark.slow),
        pytest.param(90, marks=pytest.mark.slow),
        70_001,
        pytest.param(600_000, marks=pytest.mark.slow),
        pytest.param(750_000, marks=pytest.mark.slow),
    ],
)
def test_a_flipped_bit_fails_the_load_and_the_next_is_right(device, monkeypatch, offset):
    network = FaultyNetwork(monkeypatch)
    with CountingPair(monkeypatch, source=device, dest=device, tcp_sockets=1, timeout=1) as pair:
        assert pair.next_load_shrinks()
        network.flip_bit(after=offset)
        assert pair.load().error
        assert pair.next_load_shrinks()


@pytest.mark.parametrize("stored", [-1, 0, 100, 1 << 40])
def test_an_impossible_length_is_refused(monkeypatch, stored):
    send = Connection.send

    def send_with_wrong_length(connection, message):
        if isinstance(message, ChunkHeader):
            message = message._replace(stored=stored)
        send(connection, message)

    with CountingPair(monkeypatch) as pair:
        monkeypatch.setattr(Connection, "send", send_with_wrong_length)
        assert f"would send {stored} bytes" in pair.load().error


@pytest.mark.slow
def test_auto_tries_it_on_a_slow_network_and_says_what_it_found(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    relay = Relay(10e6)  # At this speed, each load fills a window.
    # On a busy machine, a load's first slice could fill one too.
    monkeypatch.setattr("kvconn.handoff.protocol.sharing.MIN_SLICE_BYTES", 1 << 30)
    dial = sockets.dial

    def dial_through_relay(address, timeout):
        port = int(address.rpartition(":")[2])
        return dial(f"127.0.0.1:{relay.open(port)}", timeout)

    monkeypatch.setattr(sockets, "dial", dial_through_relay)
    with CountingPair(
        monkeypatch, compress=("auto", "auto"), source=device, dest=device, tcp_sockets=2
    ) as pair:
        assert not pair.next_load_shrinks()
        assert pair.next_load_shrinks()
    assert caplog.text.count("GB/s with it and") == 1


@pytest.mark.gpu
def test_a_graph_capture_survives_a_compressed_load(monkeypatch):
    capturing = False
    calls = []
    results = []
    call = driver.call

    def call_during_capture(name, *args):
        if name == "cuLaunchKernel":
            until(lambda: capturing)
        calls.append(name)
        call(name, *args)

    with CountingPair(monkeypatch, source="cuda", dest="cuda") as pair:

        def load_has_ended():
            results.extend(call_hooks(pair.decoder.connector))
            return results

        tensor = torch.ones(8, device="cuda").mul_(1)  # This loads the kernel before the capture.
        load = pair.claim()
        graph = torch.cuda.CUDAGraph()
        monkeypatch.setattr(driver, "call", call_during_capture)
        pair.decoder.start(load)
        with torch.cuda.graph(graph, capture_error_mode="global"):
            tensor.mul_(2)
            capturing = True
            until(load_has_ended, 30)
        graph.replay()
        assert tensor.tolist() == [2] * 8
        assert not [name for name in calls if "Alloc" in name]
        assert pair.shrank(results[0])


class SimulatedLoads:
    """Drives the adaptive policy with loads that take no real time. Speeds are bytes a second."""

    def __init__(self, latency=0):
        self.verdicts = []
        self._latency = latency
        self._policy = compression.AdaptiveCompression(
            max_network_speed=4e9, report=lambda on, why: self.verdicts.append(on)
        )

    def run(self, network, codec=10e9, ratio=1.4, loads=400, size=128 << 20):
        """Return the fraction of the loads that were compressed."""
        compressed = 0
        for _ in range(loads):
            if self._policy.wanted(size):
                compressed += 1
                sent = int(size / ratio)
                seconds = max(sent / network, size / codec)
            else:
                sent = size
                seconds = size / network
            self._policy.record(size, sent, seconds + self._latency)
        return compressed / loads


def test_a_fast_network_and_small_loads_are_never_compressed():
    simulated = SimulatedLoads()
    assert simulated.run(network=9e9) == 0
    assert simulated.run(network=1e6, size=100_000) == 0
    assert not simulated.verdicts


@pytest.mark.parametrize("size", [2 << 20, 128 << 20])
def test_it_follows_the_network_both_ways(size):
    simulated = SimulatedLoads()
    loads = 400 * max(1, compression.WINDOW_BYTES // size)
    for network, expected in [(1.25e9, 1), (20e9, 0), (1.25e9, 1)]:
        simulated.run(network, loads=loads, size=size)  # The policy adapts during these.
        assert abs(simulated.run(network, loads=loads, size=size) - expected) < 0.02


@pytest.mark.parametrize(
    ("handicap", "most_trials"),
    [({"ratio": 1}, 0.02), ({"codec": 0.5e9}, 0.02), ({"codec": 1e9}, 0.07)],
)
def test_it_stays_off_where_it_gains_nothing(handicap, most_trials):
    simulated = SimulatedLoads()
    assert 0 < simulated.run(network=1.25e9, **handicap) < most_trials
    assert not any(simulated.verdicts)


def test_it_soon_notices_that_a_network_on_which_it_lost_narrowly_has_slowed_down():
    simulated = SimulatedLoads()
    simulated.run(network=3.8e9, codec=3e9)
    assert not any(simulated.verdicts)
    simulated.run(network=1.25e9, codec=3e9, loads=20)
    assert simulated.verdicts[-1]


def test_a_small_gain_keeps_it_on_but_does_not_start_it():
    started = SimulatedLoads()
    started.run(network=1e9, loads=2)
    assert started.run(network=1e9, codec=1.05e9) > 0.98
    assert SimulatedLoads().run(network=1e9, codec=1.05e9) < 0.07


@pytest.mark.parametrize(("codec", "pays"), [(10e9, True), (2.9e9, False)])
def test_a_trial_is_not_misled_by_loads_of_another_size(codec, pays):
    """Small loads are slow either way. Here the trial has them if it should win, and else not."""
    small = {"size": 4 << 20, "loads": 15}
    large = {"size": 64 << 20, "loads": 1}
    simulated = SimulatedLoads(latency=0.002)
    simulated.run(network=3e9, codec=codec, **small)
    simulated.run(network=3e9, codec=codec, **large)
    trial = small | {"loads": 16} if pays else large
    assert simulated.run(network=3e9, codec=codec, **trial) == 1
    assert simulated.verdicts == [pays]


def test_one_stall_on_a_fast_network_costs_two_loads():
    simulated = SimulatedLoads()
    simulated.run(network=1e8, loads=1)
    assert simulated.run(network=20e9, loads=100) == 0.02


@pytest.mark.slow
def test_the_benchmark(device, tmp_path, capfd):
    values = torch.randn(50, 4, 2, 64, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "kv.npy", values.bfloat16().view(torch.uint16).numpy())
    np.save(tmp_path / "floats.npy", values.numpy())
    (tmp_path / "empty").touch()
    command = ["bench", "--device", device, "--tokens=1000", "--repeat=1", "--json"]

    for bad_file in ["floats.npy", "empty", "absent"]:
        assert cli.main([*command, "--compression", str(tmp_path / bad_file)]) == 1
        assert "capture_kv.py writes such a file" in capfd.readouterr().err

    assert cli.main([*command, "--compression", str(tmp_path / "kv.npy")]) == 0
    rows = json.loads(capfd.readouterr().out)
    assert len(rows) == 15
    assert all(row["exact"] for row in rows)
    assert all(row["smaller"] > 1.4 for row in rows[:4])

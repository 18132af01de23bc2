"""Compression over tcp: who turns it on, what crosses the wire, and when it pays."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvconn import cli
from kvconn.cli.bench.compression.relay import Relay
from kvconn.copy import driver
from kvconn.handoff.transports import tcp
from kvconn.handoff.transports.tcp import compression
from kvconn.net import sockets
from kvconn.net.connection import Connection
from tests.helpers.caches import Geometry, naive_copy
from tests.helpers.exponents import tame
from tests.helpers.peers import Decoder, Prefiller, call_hooks, until
from tests.helpers.transports import Wire

SHAPE = Geometry(heads=4, widths=(128, 128), blocks=48)
TOKENS, THEIRS, OURS = 701, range(44), range(47, 3, -1)
DEVICES = [("cpu", "cpu")] + [
    pytest.param(*pair, marks=pytest.mark.gpu)
    for pair in (("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda"))
]


class Pair(ExitStack):
    def __init__(self, monkeypatch, theirs, ours, source="cpu", dest="cpu", shape=SHAPE, **options):
        super().__init__()
        options["backend"] = "tcp"
        self.prefiller = self.enter_context(
            Prefiller([SHAPE], source, {"compress": theirs, **options})
        )
        self.decoder = self.enter_context(Decoder(shape, dest, compress=ours, **options))
        self.random, self.poison = self.prefiller.raws[0].clone(), self.decoder.raw.clone()
        self.hold(tame(self.random))
        # Counted as they are read, since a prefiller may write on for a load that has failed.
        self.crossed, self._loads, read = [], 0, Connection.read_into
        monkeypatch.setattr(
            Connection,
            "read_into",
            lambda link, room: self.crossed.append(len(room)) or read(link, room),
        )

    def hold(self, raw):
        self.prefiller.raws[0].copy_(raw)
        reference = self.decoder.geometry.over(self.decoder.expected)
        naive_copy([SHAPE.over(raw.cpu())], THEIRS, reference, OURS, TOKENS)

    def claim(self):
        self._loads += 1
        self.decoder.raw.copy_(self.poison)
        self.crossed.clear()
        ticket = self.prefiller.offer(str(self._loads), TOKENS, THEIRS)
        return self.decoder.claim("d", ticket, TOKENS, OURS)

    def shrunk(self):
        """Whether an exact load crossed the wire smaller, or else its error."""
        self.decoder.start(self.claim())
        (result,) = self.decoder.finish()
        assert result.error or self.decoder.exact()
        return result.error or sum(self.crossed) < 0.8 * result.nbytes


@pytest.mark.parametrize(("source", "dest"), DEVICES)
@pytest.mark.parametrize("ring_size", ["128MiB", "300KiB"])
def test_compressed_chunks_arrive_exactly(monkeypatch, source, dest, ring_size):
    shard = replace(SHAPE, form="separate", heads=3, first_head=1, total_heads=4, block_size=24)
    options = {"ring_size": ring_size, "tcp_sockets": 3}
    with Pair(monkeypatch, True, True, source, dest, shard, **options) as pair:
        assert pair.shrunk() is True


@pytest.mark.parametrize(
    ("theirs", "ours", "shrunk", "logged"),
    [
        ("auto", "TRUE", True, ", compressed"),
        (True, "auto", True, ", compressed"),
        (False, True, False, "the prefiller has that off"),
        (True, "off", False, "the decoder has that off"),
        ("auto", "auto", False, "compression is tried below 0.15 GB/s"),
    ],
)
def test_either_end_turns_it_on_and_either_off(monkeypatch, caplog, theirs, ours, shrunk, logged):
    caplog.set_level(logging.INFO, "kvconn")
    with Pair(monkeypatch, theirs, ours) as pair:
        assert pair.shrunk() is shrunk
    (line,) = caplog.messages
    assert logged in line


def test_kv_that_does_not_shrink_goes_raw_and_is_seldom_tried(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    turns, gather, tried = [], tcp.Compressor.gather, []
    monkeypatch.setattr(tcp.Compressor, "gather", lambda *args: turns.append(1) or gather(*args))
    with Pair(monkeypatch, True, True, device, device) as pair:
        pair.hold(pair.random)
        for _ in range(7):
            turns.clear()
            assert pair.shrunk() is False
            tried.append(bool(turns))
        pair.hold(tame(pair.random))
        assert pair.shrunk() is True
    assert tried == [True, False, True, False, False, False, False]
    assert caplog.text.count("is off: the KV does not shrink") == 1


@pytest.mark.parametrize("at", [1, 90, 70_001, 600_000, 750_000])
def test_a_flipped_bit_fails_the_load_and_the_next_is_right(device, monkeypatch, at):
    wire = Wire(monkeypatch)
    with Pair(monkeypatch, True, True, device, device, tcp_sockets=1, timeout=1) as pair:
        assert pair.shrunk() is True
        wire.harm, wire.at = "flip", at
        assert isinstance(pair.shrunk(), str) and pair.shrunk() is True


@pytest.mark.parametrize("stored", [-1, 0, 100, 1 << 40])
def test_an_impossible_length_is_refused(monkeypatch, stored):
    with Pair(monkeypatch, True, True) as pair:
        send = Connection.send

        def lie(link, message):
            send(
                link,
                message._replace(stored=stored) if type(message) is tcp.ChunkHeader else message,
            )

        monkeypatch.setattr(Connection, "send", lie)
        assert f"would send {stored} bytes" in pair.shrunk()


def test_auto_tries_it_on_a_slow_link_and_says_what_it_found(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvconn")
    relay, dial = Relay(10e6), sockets.dial  # so that each load fills a window

    def slowly(place, timeout):
        return dial(f"127.0.0.1:{relay.open(int(place.rpartition(':')[2]))}", timeout)

    monkeypatch.setattr(sockets, "dial", slowly)
    with Pair(monkeypatch, "auto", "auto", device, device, tcp_sockets=2) as pair:
        assert [pair.shrunk(), pair.shrunk()] == [False, True]
    assert caplog.text.count("GB/s with it and") == 1


@pytest.mark.gpu
def test_a_graph_capture_survives_a_compressed_load(monkeypatch):
    with Pair(monkeypatch, True, True, "cuda", "cuda") as pair:
        x, load, results = torch.ones(8, device="cuda").mul_(1), pair.claim(), []
        graph, calls, call = torch.cuda.CUDAGraph(), [], driver.call

        def spy(name, *args):
            if name == "cuLaunchKernel":
                until(lambda: capturing)
            calls.append(name)
            call(name, *args)

        capturing = False
        monkeypatch.setattr(driver, "call", spy)
        pair.decoder.start(load)
        with torch.cuda.graph(graph, capture_error_mode="global"):
            x.mul_(2)
            capturing = True
            until(lambda: results.extend(call_hooks(pair.decoder.connector)) or results, 30)
        graph.replay()
        assert x.tolist() == [2] * 8 and not [name for name in calls if "Alloc" in name]
        assert pair.decoder.exact() and sum(pair.crossed) < 0.8 * results[0].nbytes


class Simulated:
    """Loads over a link and a codec of given speeds, in bytes a second."""

    def __init__(self):
        self.reports = []
        self.gauge = compression.AdaptiveCompression(4e9, lambda on, _: self.reports.append(on))

    def share(self, link, codec=10e9, ratio=1.4, loads=400, size=128 << 20):
        """Of the loads that were compressed."""
        count = 0
        for _ in range(loads):
            count += (on := self.gauge.wanted(size))
            sent = int(size / ratio) if on else size
            self.gauge.note(size, sent, max(sent / link, on * size / codec))
        return count / loads


def test_a_fast_link_and_small_loads_are_never_compressed():
    simulated = Simulated()
    assert simulated.share(9e9) == 0 == simulated.share(1e6, size=100_000)
    assert not simulated.reports


@pytest.mark.parametrize("size", [2 << 20, 128 << 20])
def test_it_follows_the_link_both_ways(size):
    simulated, loads = Simulated(), 400 * max(1, compression.WINDOW_BYTES // size)
    for link, on in (1.25e9, True), (20e9, False), (1.25e9, True):
        simulated.share(link, loads=loads, size=size)
        assert abs(simulated.share(link, loads=loads, size=size) - on) < 0.02


@pytest.mark.parametrize("why", [{"ratio": 1}, {"codec": 1e9}])
def test_it_stays_off_where_it_gains_nothing(why):
    simulated = Simulated()
    assert 0 < simulated.share(1.25e9, **why) < 0.02 and not any(simulated.reports)


def test_a_small_gain_keeps_it_on_but_does_not_start_it():
    started, fresh = Simulated(), Simulated()
    started.share(1e9, loads=2)
    assert started.share(1e9, codec=1.05e9) > 0.98 and fresh.share(1e9, codec=1.05e9) < 0.02


def test_one_stall_on_a_fast_link_costs_two_loads():
    simulated = Simulated()
    simulated.share(1e8, loads=1)
    assert simulated.share(20e9, loads=100) == 0.02


def test_the_benchmark(device, tmp_path, capfd):
    values = torch.randn(50, 4, 2, 64, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "kv.npy", values.bfloat16().view(torch.uint16).numpy())
    np.save(tmp_path / "floats.npy", values.numpy())
    (tmp_path / "empty").touch()
    command = ["bench", "--device", device, "--tokens=1000", "--repeat=1", "--json"]
    for name in "floats.npy", "empty", "absent":
        assert cli.main([*command, "--compression", str(tmp_path / name)]) == 1
        assert "capture_kv.py writes such a file" in capfd.readouterr().err
    assert cli.main([*command, "--compression", str(tmp_path / "kv.npy")]) == 0
    rows = json.loads(capfd.readouterr().out)
    assert len(rows) == 15 and all(row["exact"] for row in rows)
    assert all(row["smaller"] > 1.4 for row in rows[:4])

"""`kvconn bench`: its rows, its chart, and the flags that it refuses."""

import json
import signal
import subprocess
import sys
import time

import pytest

from kvconn import cli
from kvconn.cli.bench import fleet
from kvconn.cli.bench.client.network import shaped_network
from kvconn.cli.bench.report import Output, SweepRow, sweep_table
from kvconn.cli.bench.targets import with_targets
from tests.helpers.commands import run_python

# It runs the command with its stores in the folder argv[1], and not in /dev/shm.
BENCH_IN_FOLDER = """
import sys
from kvconn import cli
from kvconn.cli.bench import store

store.TMPFS = sys.argv[1]
cli.main(["bench", *sys.argv[2:]])
"""


def bench_rows(*flags):
    return json.loads(run_python("-m", "kvconn", "bench", "--json", *flags))


def column(rows, key, backend):
    return [row[key] for row in rows if row["backend"] == backend]


@pytest.mark.slow
def test_bench_prints_only_json():
    shapes = ["--shape=llama-8b-block-outer", "--shape=deepseek-v3"]
    rows = bench_rows("--tokens=64", "--repeat=2", *shapes)
    assert set(column(rows, "shape", "shm-ring")) == {"llama-8b-block-outer", "deepseek-v3"}
    assert column(rows, "shape", "tcp") == ["llama-8b-block-outer"]
    assert column(rows, "measure", "store") == ["save", "load", "find 10k", "find 100k"]
    for row in rows:
        assert row["exact"]
        assert row["ms"] > 0
        if row["bytes"]:
            assert row["gbps"] > 0
            assert row["limit_gbps"] > 0


@pytest.mark.slow
def test_the_nixl_transport_and_encryption_have_targets_from_the_same_run():
    pytest.importorskip("nixl")
    flags = ["--shape=llama-8b", "--backend=nixl", "--backend=tcp", "--encrypt"]
    rows = bench_rows("--tokens=64", "--repeat=1", *flags)
    assert all(row["exact"] for row in rows)
    found = {(row["backend"], row["measure"]): row for row in rows}
    five_times_nixl = pytest.approx(5 * found["nixl", "read"]["gbps"], abs=0.001)
    assert found["kvconn-nixl", "hand-off"]["target_gbps"] == five_times_nixl
    share_of_tcp = pytest.approx(0.6 * found["tcp", "hand-off"]["gbps"], abs=0.001)
    assert found["tcp-tls", "hand-off"]["target_gbps"] == share_of_tcp
    try:
        with shaped_network():
            pass
    except ValueError as error:
        pytest.skip(str(error))
    assert found["tcp", "25 Gbit/s"]["target"] is None
    assert found["tcp-tls", "25 Gbit/s"]["target_gbps"] == pytest.approx(2.8125, abs=0.001)


@pytest.mark.parametrize(
    ("gbps", "exact", "verdict"), [(100, True, "met"), (99, True, "missed"), (100, False, "missed")]
)
def test_only_an_exact_row_that_is_fast_enough_meets_its_target(gbps, exact, verdict):
    peer = SweepRow("llama-8b", "nixl", "read", 4096, 1, ms=1, gbps=20, limit_gbps=999, exact=True)
    ours = peer._replace(backend="kvconn-nixl", measure="hand-off", gbps=gbps, exact=exact)
    table = sweep_table(with_targets([ours, peer]), "a GPU")
    assert table.splitlines()[-1].split()[:2] == [verdict, "kvconn-nixl,"]
    assert "Targets" not in sweep_table(with_targets([ours]), "a GPU")  # NIXL's own read failed.


def test_a_pinned_store_has_a_target_for_loads_and_one_for_saves():
    load = SweepRow("llama-8b", "store-pin", "load", 4096, 1, 1, gbps=40, limit_gbps=50, exact=True)
    table = sweep_table(with_targets([load, load._replace(measure="save")]), "a GPU")
    assert [line.split()[0] for line in table.splitlines()[-2:]] == ["missed", "met"]


def test_the_table_shows_only_the_time_of_a_lookup():
    load = SweepRow(
        shape="llama-8b",
        backend="store",
        measure="load",
        tokens=256,
        bytes=32 << 20,
        ms=1.5,
        gbps=20,
        limit_gbps=40,
        exact=True,
    )
    lookup = load._replace(measure="find 10k", bytes=0, gbps=0, limit_gbps=0, exact=False)
    *_, load_line, lookup_line = sweep_table([load, lookup], "a GPU").splitlines()
    assert load_line.split()[2:] == ["load", "32", "1.500", "20.00", "40.00", "50%", "yes"]
    assert lookup_line.split()[2:] == ["find", "10k", "1.500", "NO"]


@pytest.mark.slow
def test_bench_draws_each_size_beside_the_limit(tmp_path):
    chart = tmp_path / "a chart.SVG"
    rows = bench_rows("--shape=llama-70b-tp8", "--plot", chart, "--tokens=256", "--repeat=1")
    assert [row["tokens"] for row in rows if row["backend"].startswith("shm")] == [64, 256]
    svg = chart.read_text()
    for label in ("kvconn shm", "limit of shm", "GB/s"):
        assert label in svg
    nixl_ran = any(row["backend"] == "nixl" for row in rows)
    assert ("NIXL" in svg) == nixl_ran


@pytest.mark.slow
def test_the_fleet_benchmark_loads_from_every_peer(capsys):
    scale = fleet.Scale(prefillers=3, decoders=4, idle_seconds=0, long_load_mib=4)
    assert fleet.run(scale, "cpu", Output(as_json=True)) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["loads"] for row in rows if row["loads"]] == [3, 3, 4, 4, 1, fleet.SHORT_LOADS, 1]
    bare, started, in_turn = rows[:3]
    assert bare["descriptors"] < started["descriptors"] < in_turn["descriptors"]
    assert bare["threads"] < in_turn["threads"]


@pytest.mark.parametrize(("name", "reason"), [("chart", "ends in"), ("no/chart.png", "folder")])
def test_bench_refuses_a_chart_before_it_measures(name, reason, tmp_path, capsys):
    assert cli.main(["bench", "--plot", str(tmp_path / name)]) == 1
    error = capsys.readouterr().err
    assert reason in error
    assert "[1/" not in error


@pytest.mark.parametrize("flag", ["--shape=llama-8b", "--backend=tcp", "--tokens=9", "--encrypt"])
def test_bench_refuses_a_flag_that_would_do_nothing(flag, capsys):
    assert cli.main(["bench", "--proxy", flag]) == 1
    assert flag.partition("=")[0] in capsys.readouterr().err


@pytest.mark.slow
def test_sigterm_leaves_no_store_behind(tmp_path):
    flags = ["--device=cpu", "--backend=store", "--tokens=64", "--repeat=100000"]
    with subprocess.Popen([sys.executable, "-c", BENCH_IN_FOLDER, tmp_path, *flags]) as bench:
        try:
            while not any(tmp_path.glob("kvconn-bench-*/*/kvconn-*")):  # Wait for a first entry.
                assert bench.poll() is None
                time.sleep(0.05)
            bench.terminate()
            assert bench.wait(60) == 128 + signal.SIGTERM
        finally:
            bench.kill()
    assert not list(tmp_path.iterdir())

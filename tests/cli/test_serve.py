"""`kvconn serve` up to the start of its engines. tests/engines/vllm/test_serve.py has the rest."""

import gzip
import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from kvconn import cli
from kvconn.cli.serve import logs, plan, traces
from tests.helpers.peers import until


@pytest.fixture
def dry(capsys, monkeypatch):
    """Each command's words, by name."""

    def run(gpus, *flags):
        monkeypatch.setattr(plan, "visible_gpus", lambda: list(gpus))
        assert cli.main(["serve", "my model", "--dry-run", *flags]) == 0
        run.lines = lines = capsys.readouterr().out.splitlines()
        return {a[2:]: shlex.split(b) for a, b in itertools.pairwise(lines) if a[0] == "#"}

    return run


def values(commands, prefix):
    found = ([w for w in words if w.startswith(prefix)] for words in commands.values())
    return [words[-1].removeprefix(prefix) for words in found if words]


def test_each_rank_gets_a_gpu_of_its_own(dry):
    commands = dry("2345679", "--prefillers=2", "--prefill-tp", "2", "--decode-flags=-pp 3")
    assert values(commands, "CUDA_VISIBLE_DEVICES=") == ["2,3", "4,5", "6,7,9"]
    assert not values(commands, "--gpu-memory") and not any("until" in x for x in dry.lines)
    ports = values(commands, "--port=")
    assert len(set(ports)) == 4 and ports[-1] == "8000"
    assert commands["proxy"][-1] == f"--decode=http://127.0.0.1:{ports[2]}"


def test_engines_share_what_gpus_there_are_and_start_in_turn(dry):
    assert values(dry("0"), "--gpu-memory-utilization=") == ["0.45", "0.45"]
    assert sum(line.startswith("until") for line in dry.lines) == 1
    commands = dry("01", "--decoders=2", "--gpu_memory_utilization=0.5")
    assert values(commands, "CUDA_VISIBLE_DEVICES=") == ["0", "1", "0"]
    assert values(commands, "--gpu-memory-utilization=") == ["0.25", "0.25"]
    for flag in "--device-memory-utilization", "--gpu-memory-util":
        assert values(dry("0", flag, "0.4"), "--gpu-memory-utilization=") == ["0.2", "0.2"]
    own = dry("0", "--prefill-flags=--gpu-memory-utilization=0.3")
    assert values(own, "--gpu-memory-utilization=") == ["0.3", "0.45"]
    assert values(dry(""), "--gpu-memory-utilization=") == ["0.25", "0.25"]
    dry("0", "--kv-cache-memory-bytes", "1G")
    assert not any("until" in line for line in dry.lines)


def test_other_flags_and_options_reach_the_engines(dry):
    flags = ["--chat-template", "it's $(a) b", "--dtype=half", "-O1", "--seed", "-1"]
    words = dry("", *flags, "--store", "file:///kv", "--option", "lease=5s")["decoder-0"]
    assert words[words.index("vllm") :][:10] == ["vllm", "serve", "my model", plan.SHUTDOWN, *flags]
    assert json.loads(words[words.index("--kv-transfer-config") + 1]) == {
        "kv_connector": "kvconn",
        "kv_role": "kv_consumer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"lease": "5s", "store": "file:///kv"},
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --decode-tp 2", "needs as many GPUs; 1 found"),
        ("m -tp two", "takes a positive number"),
        ("m --option leese=1", "the nearest is 'lease'"),
        ("m --kv-transfer-config.kv_role=kv_both", "--option KEY=VALUE"),
        ("m --decode-flags=--port=1", "picked for them"),
        ("m --profile p --profiler-config={}", "one or the other"),
        ("--max-model-len 99 m", "name the model first"),
    ],
)
def test_bad_flags_name_the_fix(line, message, capsys, monkeypatch):
    monkeypatch.setattr(plan, "visible_gpus", lambda: ["0"])
    assert cli.main(["serve", *line.split(), "--dry-run"]) == 1
    assert message in capsys.readouterr().err


def serve(folder, port):
    pytest.importorskip("vllm")
    command = [sys.executable, "-m", "kvconn", "serve", folder, f"--port={port}", "--logs", folder]
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)


def test_a_port_in_use_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launcher = serve(tmp_path, taken.getsockname()[1])
        _, output = launcher.communicate(timeout=120)
    assert launcher.returncode == 1 and "proxy has stopped" in output and "in use" in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_launcher_that_is_stopped_during_start_up(tmp_path, number):
    with serve(tmp_path, 0) as launcher:
        next(line for line in launcher.stderr if "prefiller-0: starting" in line)
        children = psutil.Process(launcher.pid).children()
        launcher.send_signal(number)
        assert launcher.wait(30) == (0 if number == signal.SIGTERM else -number)
    assert len(children) >= 2
    until(lambda: not any(p.is_running() and p.status() != "zombie" for p in children), 3)


def test_the_cause_is_picked_out_of_a_log(tmp_path):
    (log := tmp_path / "log").write_bytes(
        b"(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9]     raise ValueError(\n"
        b"(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ValueError: no room\x07 \xff\n"
        b"(APIServer pid=6) WARNING 01-02 03:04:06 [a.py:1] ImportError: harmless\n"
        b"\x1b[1m(APIServer pid=6)\x1b[0m RuntimeError: Engine core initialization failed.\n"
    )
    assert logs.last_error(log) == "ValueError: no room? \ufffd"
    assert logs.last_error(tmp_path / "absent") == "it logged no cause"
    assert "core died" in logs.last_error(log, log.read_bytes().index(b"(APIServer"))


def test_traces_with_other_base_times_end_on_one_clock(tmp_path):
    for name, base, ts in ("prefiller-0", 5_000_000, 7000.5), ("decoder-0", 9_000_000, 3002.5):
        (tmp_path / name).mkdir()
        events = [{"ph": "X", "name": name, "pid": 0, "tid": 0, "ts": ts, "dur": 1}]
        trace = json.dumps({"baseTimeNanoseconds": base, "traceEvents": events})
        (tmp_path / name / "rank0.1.pt.trace.json").write_text(trace)
    (tmp_path / "decoder-0" / "rank1.1.pt.trace.json.gz").write_bytes(b"\x1f\x8b")
    text = gzip.decompress(traces.merge(tmp_path).read_bytes()).decode()
    first, second = (event for event in json.loads(text)["traceEvents"] if event["ph"] == "X")
    assert (first["ts"], second["ts"]) == (0, 2) and first["pid"] != second["pid"]
    assert "unreadable" in text

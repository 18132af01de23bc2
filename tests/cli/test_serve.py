"""`kvconn serve` up to the start of its engines. tests/engines/vllm/test_serve.py has the rest."""

import argparse
import functools
import gzip
import importlib.util
import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from kvconn import cli
from kvconn.cli.serve import add_arguments, command_line, logs, plan, traces
from kvconn.cli.serve.flags import flag_of
from kvconn.cli.vllm_process import Client
from kvconn.config.options import Options
from kvconn.engines.vllm.compat.flags import DeclaredFlag, installed_flags
from tests.helpers.peers import until

GPUS = "CUDA_VISIBLE_DEVICES="
MEMORY = "--gpu-memory-utilization="

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")


class Script:
    """The shell script that --dry-run prints."""

    def __init__(self, text):
        lines = text.splitlines()
        self.waits = sum(line.startswith("until") for line in lines)
        self.commands = {}  # The words of each program's command, by the program's name.
        for line, next_line in itertools.pairwise(lines):
            if line.startswith("# "):
                self.commands[line.removeprefix("# ")] = shlex.split(next_line)

    def values(self, prefix):
        """Return what follows `prefix` in each command that has it. Its last use counts."""
        values = []
        for words in self.commands.values():
            matches = [word for word in words if word.startswith(prefix)]
            if matches:
                values.append(matches[-1].removeprefix(prefix))
        return values


vllm_flags = functools.cache(installed_flags)


@pytest.fixture(params=[pytest.param("with vLLM", marks=needs_vllm), "without vLLM"])
def any_install(request, monkeypatch):
    """Run the test twice, since the command knows fewer of vLLM's flags where it is missing."""
    if request.param == "without vLLM":
        monkeypatch.setattr(command_line, "installed_flags", lambda: None)


@pytest.fixture(autouse=True)
def flags_are_read_once(monkeypatch):
    """Asking vLLM's parser is slow, and tests/engines/vllm/test_flags.py does it."""
    monkeypatch.setattr(command_line, "installed_flags", vllm_flags)
    monkeypatch.setattr(command_line, "parser_flags", lambda: None)


@pytest.fixture
def dry_run(capsys, monkeypatch):
    def run(*flags, gpus=(), model=("my model",)):
        monkeypatch.setattr(plan, "visible_gpus", lambda: [str(gpu) for gpu in gpus])
        status = cli.main(["serve", *model, "--dry-run", *flags])
        output = capsys.readouterr()
        assert status == 0, output.err
        return Script(output.out)

    return run


@pytest.fixture
def refusal(capsys, monkeypatch):
    """Return the message with which the command refuses a line."""

    def run(line):
        monkeypatch.setattr(plan, "visible_gpus", lambda: ["0"])
        assert cli.main(["serve", *shlex.split(line), "--dry-run"]) == 1
        output = capsys.readouterr()
        assert not output.out
        return output.err

    return run


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file into the current folder, which is the test's own."""
    monkeypatch.chdir(tmp_path)
    return lambda name, text: (tmp_path / name).write_text(text)


def test_each_rank_gets_a_gpu_of_its_own(dry_run):
    flags = ["--prefillers=2", "--prefill-tp", "2", "--decode-flags=-pp 3"]
    script = dry_run(*flags, gpus=[2, 3, 4, 5, 6, 7, 9])
    assert script.values(GPUS) == ["2,3", "4,5", "6,7,9"]
    assert not script.values("--gpu-memory")
    assert script.waits == 0
    ports = script.values("--port=")
    assert len(set(ports)) == 4
    assert ports[-1] == "8000"
    assert script.commands["proxy"][-1] == f"--decode=http://127.0.0.1:{ports[2]}"


def test_engines_on_one_gpu_divide_its_memory_and_start_in_turn(dry_run):
    script = dry_run(gpus=[0])
    assert script.values(MEMORY) == ["0.45", "0.45"]
    assert script.waits == 1


def test_only_the_engines_that_share_a_gpu_divide_the_users_fraction(dry_run):
    script = dry_run("--decoders=2", "--gpu_memory_utilization=0.5", gpus=[0, 1])
    assert script.values(GPUS) == ["0", "1", "0"]
    assert script.values(MEMORY) == ["0.25", "0.25"]


@pytest.mark.parametrize("flag", ["--device-memory-utilization", "--gpu-memory-util"])
def test_the_fraction_may_be_spelled_as_vllm_allows(dry_run, any_install, flag):
    assert dry_run(flag, "0.4", gpus=[0]).values(MEMORY) == ["0.2", "0.2"]


def test_a_fraction_for_one_role_is_not_divided(dry_run):
    script = dry_run("--prefill-flags=--gpu-memory-utilization=0.3", gpus=[0])
    assert script.values(MEMORY) == ["0.3", "0.45"]


def test_engines_on_the_cpu_divide_half_of_the_memory(dry_run):
    assert dry_run().values(MEMORY) == ["0.25", "0.25"]


def test_engines_whose_caches_have_a_fixed_size_start_at_once(dry_run):
    assert dry_run("--kv-cache-memory-bytes", "1G", gpus=[0]).waits == 0


def test_other_flags_and_options_reach_the_engines(dry_run, any_install):
    flags = ["--chat-template", "it's $(a) b", "--dtype=half", "-O1", "--seed", "-1"]
    script = dry_run(*flags, "--store", "file:///kv", "--option", "lease=5s")
    words = script.commands["decoder-0"]
    command = words[words.index("vllm") :]
    assert command[:10] == ["vllm", "serve", "my model", "--shutdown-timeout=30", *flags]
    config = words[words.index("--kv-transfer-config") + 1]
    assert json.loads(config) == {
        "kv_connector": "kvconn",
        "kv_role": "kv_consumer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"lease": "5s", "store": "file:///kv"},
    }


@pytest.mark.parametrize(
    ("in_file", "typed"),
    [
        ("", ["--store", "file:///a b", "--store=redis://far"]),
        ("", ["--option", "store=file:///a b", "--option", "store=redis://far"]),
        ("", ["--option", 'store=["file:///a b", "redis://far"]']),
        ("store: [file:///a b, redis://far]", []),
        ("option: {store: [file:///a b, redis://far], store_size: [1GiB, null]}", []),
        ("store: [file:///old]", ["--store", "file:///a b", "--store", "redis://far"]),
        ("option: {store: file:///old}", ["--option", "store=file:///a b,redis://far"]),
    ],
)
def test_the_tiers_of_a_store_reach_the_engines(dry_run, tmp_path, in_file, typed):
    file = tmp_path / "serve.yaml"
    file.write_text(in_file)
    words = dry_run("--config", str(file), *typed).commands["decoder-0"]
    config = json.loads(words[words.index("--kv-transfer-config") + 1])
    tiers = Options.parse(config["kv_connector_extra_config"]).tiers
    assert [str(tier.store) for tier in tiers] == ["file:///a b", "redis://far:6379"]


@pytest.mark.parametrize(
    "flag",
    [
        '--allowed-origins=["https://a.example"]',
        '--allowed-methods=["POST"]',
        '--allowed-headers=["*"]',
        "--allow-credentials",
        "--root-path=/llm",
        "--ssl-ca-certs=/ca",
        "--ssl-cert-reqs=0",
        "--ssl-ciphers=HIGH",
        "--enable-ssl-refresh",
        "--grpc-port=0",
        "--shutdown-t=9",
        pytest.param("--opt=2", marks=needs_vllm),
    ],
)
def test_a_flag_that_the_release_passed_on_still_reaches_the_engines(dry_run, flag):
    commands = dry_run(flag).commands
    assert flag in commands["prefiller-0"]
    assert flag in commands["decoder-0"]


def test_a_flag_that_only_vllms_parser_knows_is_passed_on(dry_run, any_install, monkeypatch):
    flags = {"--restarts": DeclaredFlag("--restarts", is_switch=False)}
    monkeypatch.setattr(command_line, "parser_flags", lambda: flags)
    assert dry_run("--restarts=2").values("--restarts=") == ["2", "2"]


def test_the_routing_flags_reach_only_the_proxy(dry_run):
    flags = ["--legs=in-turn", "--hand-off=auto", "--hand-off-tokens=64"]
    commands = dry_run(*flags).commands
    assert commands["proxy"][-3:] == flags
    assert not set(flags) & set(commands["decoder-0"])


def test_the_front_doors_flags_reach_only_the_proxy(dry_run):
    flags = ["--ssl_certfile", "/c", "--ssl-keyfile=/k", "--admin-key-file=/a", "--max-requests=9"]
    commands = dry_run(*flags, "--shutdown-delay=2").commands
    expected = {"--ssl-certfile=/c", *flags[2:], "--shutdown-delay=2.0"}
    assert expected <= set(commands["proxy"])
    names = {flag.partition("=")[0] for flag in expected}
    assert not names & {word.partition("=")[0].replace("_", "-") for word in commands["decoder-0"]}


def test_the_shutdown_timeout_reaches_the_proxy_and_the_engines(dry_run):
    script = dry_run("--shutdown-timeout=1.5s", "--decode-flags=--shutdown-timeout=9")
    assert script.values("--shutdown-timeout=") == ["2", "9", "1.5"]


def test_a_file_is_seen_as_flags_are(dry_run, any_install, write):
    write(
        "c.yaml",
        """
        model: from/file
        host: 0.0.0.0
        port: 9000
        ssl_certfile: /c.pem
        tensor_parallel_size: 2
        gpu-memory-utilization: 0.8
        decoders: 2
        option: {lease: 5s}
        """,
    )
    script = dry_run("--config", "c.yaml", gpus=[0, 1, 2, 3], model=())
    assert script.values(GPUS) == ["0,1", "2,3", "0,1"]
    assert script.values(MEMORY) == ["0.4", "0.8", "0.4"]
    assert script.values("--host=") == ["127.0.0.1"] * 3 + ["0.0.0.0"]
    assert script.values("--port=")[-1] == "9000"
    assert script.values("--ssl") == ["-certfile=/c.pem"]
    assert script.values("from/") == ["file"] * 3
    assert '"lease":"5s"' in script.commands["decoder-1"][-2]


def test_the_command_line_wins_over_files_and_a_role_over_both_roles(dry_run, write):
    write("all.yaml", "{model: all, port: 1, seed: 1, max-num-seqs: 1, max-model-len: 1}")
    write("d.yaml", "{model: d, seed: 2, max-num-seqs: 2, max-model-len: 2}")
    flags = ["--port=8000", "--max-num-seqs=3", "--max-model-len=3", "--config=all.yaml"]
    flags.append("--decode-flags=--max-model-len=4 --config d.yaml")

    script = dry_run(*flags)
    assert script.values("--seed=") == ["1", "2"]
    assert script.values("--max-num-seqs=") == ["3", "3"]
    assert script.values("--max-model-len=") == ["3", "4"]
    assert script.values("--port=")[-1] == "8000"
    assert script.values("my ") == ["model", "model"]
    assert not script.values("--model")

    commands = dry_run(*flags, model=()).commands
    models = [words[words.index("serve") + 1] for words in list(commands.values())[:2]]
    assert models == ["all", "d"]


@needs_vllm
def test_each_kind_of_value_in_a_file(dry_run, write):
    write(
        "c.yaml",
        """
        enforce-eager: true
        enable_prefix_caching: false
        disable-log-stats: false
        headless: false
        kv-offloading-size: null
        lora-modules: []
        served-model-name: [a, b]
        seed: -1
        hf-overrides: {a: [true]}
        allowed_origins: [https://a.example]
        """,
    )
    words = dry_run("--config=c.yaml").commands["decoder-0"]
    assert words[words.index("--shutdown-timeout=30") + 1 : words.index(f"{MEMORY}0.25")] == [
        "--enforce-eager",
        "--no-enable-prefix-caching",
        *["--served-model-name", "a", "b"],
        "--seed=-1",
        '--hf-overrides={"a": [true]}',
        '--allowed_origins=["https://a.example"]',
    ]


def test_a_key_from_a_file_is_in_no_command_and_is_not_printed(dry_run, write):
    write("c.yaml", "api-key: sesame")
    words = dry_run("--config=c.yaml").commands["decoder-0"]
    assert "sesame" not in " ".join(words)
    assert "VLLM_API_KEY=${VLLM_API_KEY:?}" in words


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_offloading_size: 4", "c.yaml: --kv-offloading-size cannot be passed on"),
        ("kv-transfer-config: {kv_connector: x}", "--option KEY=VALUE"),
        ("tensor-parallel-size: 2", "needs as many GPUs"),
        ("port: http", "c.yaml: argument --port: use 0 to"),
        ("prefiller: 2", "c.yaml: there is no flag --prefiller; did you mean --prefillers?"),
        ("headless: 'false'", "without quotes"),
        ("decode-flags: {seed: 1}", "as in `decode-flags: --max-num-seqs 8`"),
        ("--seed: 1", "without the dashes"),
        ("config: c.yaml", "cannot name another"),
        ("seed=1", "must have a line such as"),
        ("seed: 1\n\tport: 2", "c.yaml, line 2: "),
        ("seed: \0", "not text"),
    ],
)
def test_a_bad_file_names_the_fix(refusal, any_install, write, text, message):
    write("c.yaml", text)
    assert message in refusal("m --config c.yaml")


@pytest.mark.parametrize(
    "flags",
    [
        "--kv-offloading-size 10",
        "--kv_offloading_size=10",
        "--kv-offloading-s 10",
        "--decode-flags='--kv-offloading-size 1.5'",
        "--prefill-flags='--config c.yaml'",
        "--kv-transfer {}",
        "--kv_transfer_config.kv_connector NixlConnector",
        "--kv-transfer-c.kv_role=kv_both",
        "--ec-transfer-config.ec_role ec_producer",
        "--mm-encoder-only",
        "--headless",
        "-asc 0",
        "--grpc",
        "--uds /s",
        "--ssl-certfile c --ssl-cert-reqs 2",
        "--ssl-certfile c --decode-flags=--enable-ssl-refresh",
        "--decode-flags=--ssl-certfile=c",
    ],
)
def test_a_flag_that_cannot_work_is_refused_in_any_spelling(refusal, any_install, write, flags):
    write("c.yaml", "kv-offloading-size: 10")
    assert "cannot be passed on" in refusal(f"m {flags}")


@pytest.mark.parametrize(
    ("line", "right_name"),
    [
        ("m --prefiller 2", "--prefillers"),
        ("m --dry", "--dry-run"),
        ("m --restrat", "--restart"),
        ("m --decode 2", "--decoders"),  # vLLM would take it for a flag of its own.
        ("--confg c.yaml", "--config"),
        pytest.param("m --max-model-length 9", "--max-model-len", marks=needs_vllm),
        pytest.param("m --decode-flags=--enforce_egaer", "--enforce-eager", marks=needs_vllm),
        pytest.param("m --tp 2", "--tensor-parallel-size", marks=needs_vllm),
        pytest.param("m -max-num-seqs 2", "--max-num-seqs", marks=needs_vllm),
        pytest.param("m --compilaton-config.mode=3", "--compilation-config", marks=needs_vllm),
    ],
)
def test_a_mistyped_flag_gets_the_right_name(refusal, line, right_name):
    assert f"did you mean {right_name}" in refusal(line)


@needs_vllm
def test_no_flag_of_vllm_is_taken_for_a_typo(dry_run, any_install):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    names = command_line.CommandLine(parser, words=[], unknown_words=[], files=[]).names
    for spelling in vllm_flags().keys() - set(names.own):
        assert names.resolve(flag_of([spelling])).words == [spelling]
    flags = ["-cc.mode=3", "-qfp8", "-O", "2", "--no-enforce-eager", "--max-model-l", "9"]
    assert set(flags) < set(dry_run(*flags).commands["decoder-0"])


def test_the_script_does_not_depend_on_how_a_program_is_run(dry_run, monkeypatch):
    monkeypatch.setitem(plan.EXECUTABLES, "kvconn", ["/usr/bin/kvconn"])
    assert dry_run().commands["proxy"][:3] == ["kvconn", "proxy", "--host=127.0.0.1"]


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
        ("m --model n", "named twice"),
        ("m --config absent.yaml", "cannot read absent.yaml"),
        ("m --config a --config b", "only one file"),
        ("m --decode-flags=--restart", "not of one role's engines"),
        ("m --decode-flags=eager", "neither a flag nor"),
    ],
)
def test_bad_flags_name_the_fix(refusal, any_install, line, message):
    assert message in refusal(line)


@needs_vllm
def test_a_list_of_plugins_that_leaves_kvconn_out_is_refused(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    monkeypatch.setattr(cli.serve, "supervise", lambda *_: pytest.fail("it started the engines"))
    assert cli.main(["serve", "m"]) == 1
    assert "add kvconn to that list" in capsys.readouterr().err


def start_serve(folder, port):
    """Start the command with `folder` as its model. No engine gets far enough to read that."""
    command = [sys.executable, "-m", "kvconn", "serve", folder, f"--port={port}", "--logs", folder]
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_vllm
@pytest.mark.slow
def test_a_port_in_use_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        serve = start_serve(tmp_path, port=taken.getsockname()[1])
        _, output = serve.communicate(timeout=120)
    assert serve.returncode == 1
    assert "proxy has stopped" in output
    assert "in use" in output


@needs_vllm
@pytest.mark.parametrize(
    ("stop_signal", "exit_status"),
    [
        pytest.param(signal.SIGTERM, 0, id="SIGTERM"),
        pytest.param(signal.SIGKILL, -signal.SIGKILL, id="SIGKILL", marks=pytest.mark.slow),
    ],
)
def test_no_child_outlives_a_signal_during_start_up(tmp_path, stop_signal, exit_status):
    with start_serve(tmp_path, port=0) as serve:
        assert any("prefiller-0: starting" in line for line in serve.stderr)
        children = psutil.Process(serve.pid).children()
        serve.send_signal(stop_signal)
        assert serve.wait(30) == exit_status
    assert len(children) >= 2
    until(lambda: not any(is_alive(child) for child in children), 3)


def test_an_error_reply_that_is_cut_short_does_not_end_the_command():
    def answer(listener):
        connection, _ = listener.accept()
        with connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 503 Busy\r\nContent-Length: 9\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert client.try_call("/health", 60).status is None


def test_the_real_error_is_picked_out_of_a_log(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(
        b"(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9]     raise ValueError(\n"
        b"(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ValueError: no room\x07 \xff\n"
        b"(APIServer pid=6) WARNING 01-02 03:04:06 [a.py:1] ImportError: harmless\n"
        b"\x1b[1m(APIServer pid=6)\x1b[0m RuntimeError: Engine core initialization failed.\n"
    )
    assert logs.last_error(log) == "ValueError: no room? \ufffd"
    assert logs.last_error(tmp_path / "absent") == "it logged no cause"
    after_the_real_error = log.read_bytes().index(b"(APIServer")
    assert "core died" in logs.last_error(log, start=after_the_real_error)


def write_trace(folder, base_ns, events):
    folder.mkdir()
    trace = {"baseTimeNanoseconds": base_ns, "traceEvents": events}
    (folder / "rank0.1.pt.trace.json").write_text(json.dumps(trace))


def merged_events(folder):
    content = gzip.decompress(traces.merge(folder).read_bytes())
    return json.loads(content)["traceEvents"]


def test_traces_with_different_base_times_end_on_one_clock(tmp_path):
    work = {"ph": "X", "name": "work", "pid": 0, "tid": 0, "dur": 1}
    write_trace(tmp_path / "prefiller-0", base_ns=5_000_000, events=[work | {"ts": 7000.5}])
    write_trace(tmp_path / "decoder-0", base_ns=9_000_000, events=[work | {"ts": 3002.5}])
    (tmp_path / "decoder-0" / "rank1.1.pt.trace.json.gz").write_bytes(b"\x1f\x8b")  # Cut short.

    events = merged_events(tmp_path)
    prefill, decode = [event for event in events if event["ph"] == "X"]
    assert prefill["ts"] == 0
    assert decode["ts"] == 2
    assert prefill["pid"] != decode["pid"]
    assert "unreadable" in json.dumps(events)


def test_a_kernel_is_shortened_only_if_it_overlaps_the_next_on_its_stream(tmp_path):
    kernel = {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "dur": 10}
    kernels = [kernel | {"ts": 1}, kernel | {"ts": 9}, kernel | {"ts": 10, "tid": 8}]
    write_trace(tmp_path / "decoder-0", base_ns=0, events=kernels)

    events = merged_events(tmp_path)
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["dur"] for event in slices] == [7.998, 10, 10]
    assert slices[0]["args"] == {"whole duration": 10}
    assert events[0]["args"] == {"name": "decoder-0 rank0 GPU"}

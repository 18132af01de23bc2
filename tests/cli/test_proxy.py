"""`kvconn proxy` as a command. tests/proxy/ tests what it does with requests."""

import json
import re
import resource
import signal
import socket
import subprocess
import sys

import pytest

from kvconn import cli

KVCONN = [sys.executable, "-m", "kvconn"]

WITHOUT_EXTRA = """
import sys
sys.modules.update(aiohttp=None, msgspec=None, prometheus_client=None, uvloop=None)
from kvconn.cli import main
assert main(["proxy"]) == 1
assert main(["bench", "--proxy"]) == 1
main(["proxy", "--help"])
"""


def status_of(port, request_line):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(request_line + b"\r\n\r\n")
        return int(connection.recv(100).split()[1])


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_it_starts_with_no_engine_and_stops_cleanly(stop_signal):
    with_few_files = 'ulimit -Sn 256; exec "$0" -m kvconn proxy --port 0'
    command = ["sh", "-c", with_few_files, sys.executable]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            first_line = proxy.stderr.readline()
            port = int(re.search(r"on http://127.0.0.1:(\d+)", first_line)[1])
            soft_limit, hard_limit = resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE)
            assert soft_limit == hard_limit
            assert status_of(port, b"GET /health HTTP/1.0") == 503
            assert status_of(port, b"\x1b[2Jjunk") == 400

            proxy.send_signal(stop_signal)
            assert proxy.wait(30) == 0
            (last_line,) = proxy.stderr.readlines()  # The junk was not logged.
            assert "stopping" in last_line
        finally:
            proxy.kill()


def test_without_the_extra_it_names_the_extra_and_still_has_help():
    run = subprocess.run([sys.executable, "-c", WITHOUT_EXTRA], capture_output=True, text=True)
    assert run.returncode == 0
    assert "--prefill" in run.stdout
    assert run.stderr.count("extra [proxy]") == 2


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*KVCONN, "proxy", f"--port={taken.getsockname()[1]}"]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1
    assert "in use" in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--decode=tcp://h:1", "not a server's address"),
        ("--port=70000", "0 to 65535"),
        ("--max-body=lots", "1KiB to 1GiB"),
        ("--timeout=0", "seconds"),
        ("--hand-off=never", "auto"),
        ("--hand-off-tokens=0", "a whole number"),
    ],
)
def test_bad_flags_name_the_fix(flag, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["proxy", flag])
    assert message in capsys.readouterr().err


def test_join_needs_the_proxys_url(capsys):
    assert cli.main(["proxy", "join", "--decode=8200"]) == 1
    assert "name the proxy" in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_holds_its_streams():
    command = [*KVCONN, "bench", "--proxy", "--json", "--repeat=1"]
    run = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    *rows, streams = json.loads(run.stdout)
    assert streams["held"] == 1000
    assert streams["completed"] == 1000
    assert {row["request"] for row in rows} > {"chat, 4,096 tokens", "4,096 token ids"}

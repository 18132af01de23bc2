"""`kvconn proxy` as a process."""

import json
import re
import resource
import signal
import socket
import subprocess
import sys

import pytest

from kvconn import cli

WITHOUT_EXTRA = """
import sys
sys.modules.update(aiohttp=None, msgspec=None, prometheus_client=None, uvloop=None)
from kvconn.cli import main
assert main(["proxy"]) == main(["bench", "--proxy"]) == 1
main(["proxy", "--help"])
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_starts_with_no_engine_and_stops_cleanly(stop):
    command = 'ulimit -Sn 256; exec "$0" -m kvconn proxy --port 0'
    arguments = ["sh", "-c", command, sys.executable]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            port = int(re.search(r"on http://127.0.0.1:(\d+)", proxy.stderr.readline())[1])
            soft, hard = resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE)
            assert soft == hard
            for request, status in (b"GET /health HTTP/1.0", b"503"), (b"\x1b[2Jjunk", b"400"):
                with socket.create_connection(("127.0.0.1", port), 30) as link:
                    link.sendall(request + b"\r\n\r\n")
                    assert link.recv(100).split()[1] == status
            proxy.send_signal(stop)
            assert proxy.wait(30) == 0
            (line,) = proxy.stderr.readlines()
            assert "stopping" in line
        finally:
            proxy.kill()


def test_without_the_extra():
    run = subprocess.run([sys.executable, "-c", WITHOUT_EXTRA], capture_output=True, text=True)
    assert run.returncode == 0 and "--prefill" in run.stdout
    assert run.stderr.count("extra [proxy]") == 2


def test_mistakes_are_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "kvconn", "proxy", f"--port={taken.getsockname()[1]}"]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1 and "in use" in run.stderr and "Traceback" not in run.stderr
    for flag, text in (
        ("--decode=tcp://h:1", "not a server's address"),
        ("--port=70000", "0 to 65535"),
        ("--max-body=lots", "1KiB to 1GiB"),
        ("--timeout=0", "seconds"),
    ):
        with pytest.raises(SystemExit):
            cli.main(["proxy", flag])
        assert text in capsys.readouterr().err
    assert cli.main(["proxy", "join", "--decode=8200"]) == 1
    assert "name the proxy" in capsys.readouterr().err


def test_the_benchmark_holds_its_streams():
    command = [sys.executable, "-m", "kvconn", "bench", "--proxy", "--json", "--repeat=1"]
    *rows, streams = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert streams["held"] == streams["completed"] == 1000
    assert {row["request"] for row in rows} > {"chat, 4,096 tokens", "4,096 token ids"}

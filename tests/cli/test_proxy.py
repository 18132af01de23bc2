"""`kvconn proxy` as a command. tests/proxy/ tests what it does with requests."""

import contextlib
import http.client
import json
import re
import resource
import signal
import socket
import ssl
import subprocess
import sys
import urllib.request

import pytest

from kvconn import cli
from tests.helpers.peers import until
from tests.helpers.store.redis_servers import make_certificates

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
            log = proxy.stderr.read()
            assert "junk" not in log
            assert "stopping" in log
        finally:
            proxy.kill()


@contextlib.contextmanager
def proxy_process(*flags, open_files=None):
    """Start a proxy, and yield the process and its port. Nothing reads the rest of its log."""
    limit = f"ulimit -n {open_files}; " if open_files else ""
    command = ["sh", "-c", limit + 'exec "$@"', "sh", *KVCONN, "proxy", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            yield proxy, int(re.search(r"127.0.0.1:(\d+)", proxy.stderr.readline())[1])
        finally:
            proxy.kill()


def test_a_second_signal_ends_the_wait_for_open_requests():
    with (
        proxy_process("--shutdown-timeout=10min") as (proxy, port),
        socket.create_connection(("127.0.0.1", port)) as client,
    ):
        client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\n{")
        status_of(port, b"GET /health HTTP/1.0")
        proxy.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            proxy.wait(0.5)
        proxy.terminate()
        assert proxy.wait(30) == 0
        assert "Traceback" not in proxy.stderr.read()


def test_a_log_that_nobody_reads_holds_nothing_up():
    with proxy_process() as (proxy, port):
        for _ in range(500):  # That is twice what the pipe holds.
            assert status_of(port, b"GET /%s HTTP/1.0" % (b"a" * 200)) == 404
        proxy.terminate()
        assert proxy.wait(30) == 0


def test_few_open_files_lower_the_limits_on_requests_and_connections():
    with proxy_process(open_files=128) as (proxy, port), contextlib.ExitStack() as idle:
        assert "52 requests, of which 28 run" in proxy.stderr.readline()
        for _ in range(56):
            idle.enter_context(socket.create_connection(("127.0.0.1", port)))
        with pytest.raises(urllib.error.HTTPError) as refused:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics")
        assert refused.value.code == 503
        assert refused.value.headers["Retry-After"] == "1"
        assert "too many connections" in json.load(refused.value)["error"]["message"]

        idle.close()
        until(lambda: status_of(port, b"GET /metrics HTTP/1.0") == 200)


def test_it_serves_tls_and_takes_its_admin_key_from_a_file(tmp_path):
    make_certificates(tmp_path)
    (tmp_path / "admin").write_text("0123456789abcdef\r\n", encoding="utf-8-sig")
    flags = [f"--ssl-certfile={tmp_path}/certificate.pem", f"--ssl-keyfile={tmp_path}/key.pem"]
    context = ssl.create_default_context(cafile=tmp_path / "certificate.pem")
    with proxy_process(*flags, f"--admin-key-file={tmp_path}/admin") as (_, port):
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=context)
        for key, status in ("wrong", 401), ("0123456789abcdef", 503):  # It has no engines.
            connection.request("POST", "/start_profile", headers={"X-Kvconn-Admin-Key": key})
            with connection.getresponse() as response:
                response.read()
            assert response.status == status
        connection.close()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile=key.pem", "needs --ssl-certfile"),
        ("--ssl-certfile=certificate.pem", "its own key in --ssl-keyfile"),
        ("--ssl-certfile=key.pem --ssl-keyfile=certificate.pem", "as PEM"),
        ("--ssl-certfile=certificate.pem --ssl-keyfile=locked.pem", "has a password"),
        ("--ssl-certfile=missing.pem", "cannot read missing.pem"),
        ("--admin-key-file=missing", "cannot read the admin key missing"),
        ("--admin-key-file=/dev/null", "must hold 16 to"),
        ("--admin-key-file=key.pem", "one line of ASCII"),
    ],
)
def test_bad_files_name_the_fix(flags, message, tmp_path):
    make_certificates(tmp_path)
    lock = "openssl pkey -in key.pem -aes128 -passout pass:word -out locked.pem"
    subprocess.run(lock.split(), cwd=tmp_path, check=True)
    command = [*KVCONN, "proxy", "--port=0", *flags.split()]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert message in line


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
        ("--max-total-body=1", "1KiB to 1TiB"),
        ("--max-requests=0", "a whole number"),
        ("--shutdown-timeout=soon", "seconds"),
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

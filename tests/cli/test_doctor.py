"""`kvconn doctor`: its checks, its hand-off, and each fault between two hosts."""

import argparse
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest
import torch

from kvconn import cli
from kvconn.cli.doctor import checks, command, engine, gpus, handoff, host, isolation, meeting
from kvconn.cli.doctor.findings import Finding, Report
from kvconn.cli.doctor.listening import Listening
from kvconn.cli.doctor.peer import check_peer
from kvconn.cli.doctor.settings import Settings, read_settings
from kvconn.cli.doctor.sides import Decoder, Prefiller
from kvconn.cli.doctor.store import check_store
from kvconn.config.options import Options
from kvconn.net import sockets
from kvconn.store.backends import open_store
from tests.helpers.hosts import ip, two_hosts
from tests.helpers.store.places import PASSWORD, place

DOCTOR = [sys.executable, "-m", "kvconn", "doctor"]


def cpu(**options):
    return Settings(options, device="cpu")


def only(findings):
    (found,) = findings
    return found


@pytest.fixture
def doctor(monkeypatch, capsys):
    """The command without its slowest check. Gives the status, and the findings by name."""
    monkeypatch.delitem(checks.CHECKS, "vllm")

    def run(*flags):
        status = cli.main(["doctor", "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        print(*report["findings"], sep="\n")
        return status, {found["check"]: Finding(**found) for found in report["findings"]}

    return run


def test_a_sound_host(device, tmp_path):
    flags = ["--json", f"--device={device}", f"--store=file://{tmp_path}/new/store"]
    run = subprocess.run([*DOCTOR, *flags], capture_output=True, text=True)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    found = {found["check"]: found for found in json.loads(run.stdout)["findings"]}
    checks = {"memory", "secret", "network", "store", "back end", "hand-off"}
    checks |= {"gpu", "cupy", "nccl"} if device == "cuda" else set()
    checks |= {"vllm", "plugin"} if importlib.util.find_spec("vllm") else set()
    assert {name for name in found if found[name]["level"] == "ok"} == checks
    facts = found["hand-off"]["facts"]
    assert facts["backend"] == ("shm" if device == "cuda" else "shm-ring")
    assert facts["bytes"] == 32 << 20 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["tcp", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_the_engines_json_decides_the_back_end(doctor, backend):
    config = {"kv_connector": "kvconn", "kv_connector_extra_config": {"backend": backend}}
    status, found = doctor("--kv-transfer-config", json.dumps(config))
    assert status == 0 and found["hand-off"].facts["backend"] == backend
    assert "not shm: " in found["back end"].text


def test_a_failure_has_a_fix_and_sets_the_status(doctor, tmp_path):
    (tmp_path / "secret").write_text("short")
    status, found = doctor(f"--secret-file={tmp_path}/secret", "--host=10.77.9.9", "--device=cpu")
    assert status == 1 and "openssl" in found["secret"].fix and "subnet" in found["network"].fix
    assert (found["memory"].level, found["hand-off"].level) == ("ok", "note")


def crash(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(_):
    time.sleep(600)


def test_a_check_that_crashes_or_hangs_stops_no_other(monkeypatch):
    checks = {"a": crash, "memory": host.check_memory, "b": hang, "secret": host.check_secret}
    found = []
    for finding in isolation.run_checks(checks, cpu()):
        monkeypatch.setattr(isolation, "SECONDS", 0.2 if finding.check == "memory" else 120)
        found.append(finding)
    assert [f.level for f in found] == ["fail", "ok", "fail", "ok"]
    assert "died" in found[0].text and "did not answer" in found[2].text


class Local:
    """A side in this process, called as a Child is."""

    def __init__(self, side):
        self.side = side

    def call(self, method, *args, timeout):
        return getattr(self.side, method)(*args)


@pytest.mark.usefixtures("capfd")  # which restores the standard output that a side redirects
def test_a_byte_that_changes_on_a_later_run_is_found():
    with closing(Prefiller(cpu(), {})) as source, closing(Decoder(cpu(), {})) as dest:
        flips = iter([0, 1])

        def offer():
            source.sample.pages[-1, source.sample.blocks[-1], -1] ^= next(flips)
            return source.offer()

        found = only(handoff.measure(Local(dest), offer, source.digest(), "they"))
    assert found.level == "fail" and "not those that were sent" in found.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{'kv_role': 1}", "not JSON"),
        ("[]", "a JSON object"),
        ('{"kv_connector_extra_config": 1}', "a JSON object"),
        ('{"kv_connector": "NixlConnector"}', 'no "kv_connector":"kvconn"'),
        ('{"kv_connector": "P2pNcclConnector"}', "vLLM has removed"),
        ('{"kv_buffer_size": "8e9"}', "kv_buffer_size: remove it"),
        ('{"host": "10.0.0.5"}', "put host inside"),
        ('{"kv_connector_extra_config": {"prots": 1}}', "nearest is 'ports'"),
    ],
)
def test_json_that_no_engine_would_take(config, message, capsys):
    assert cli.main(["doctor", "--kv-transfer-config", config]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("peer", ["", "host", "host:0", "host:65536", "a..b:1", "http://a:1"])
def test_a_mistyped_peer(peer):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    with pytest.raises(ValueError, match="ADDRESS:PORT"):
        command.run(parser.parse_args(["--peer", peer]))


def test_flags_win_over_the_kvconn_inside_a_multi_connector():
    ours = {"kv_connector": "kvconn", "kv_connector_extra_config": {"lease": 5, "backend": "shm"}}
    children = {"connectors": [{"kv_connector": "NixlConnector"}, ours | {"kv_port": 21001}]}
    text = json.dumps({"kv_connector": "MultiConnector", "kv_connector_extra_config": children})
    settings = read_settings(text, {"backend": "tcp", "lease": None}, None)
    assert settings.options == Options("tcp", 5)


def test_the_text_hides_passwords_and_indents_fixes(capsys):
    report = Report(as_json=False)
    report.add([Finding("store", "warn", "redis://:hunter2@h is slow", "Wait.")])
    assert report.finish() == 0
    assert capsys.readouterr().out == f"warn  store     redis://***@h is slow\n{'':16}Fix: Wait.\n"


def test_a_secret_that_others_can_read(tmp_path):
    (path := tmp_path / "secret").write_text("x" * 32)
    for mode, level in (0o644, "warn"), (0o640, "ok"):
        path.chmod(mode)
        assert only(host.check_secret(cpu(secret_file=path))).level == level


def test_ports_that_are_taken():
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, found = host.check_network(cpu(ports=server.getsockname()[1]))
        assert found.level == "warn" and "in use" in found.text
        with pytest.raises(ValueError, match="needs 3 free ports"):
            Listening(cpu(ports=server.getsockname()[1]))


def test_without_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert only(engine.check_vllm(cpu())).level == "note"


def test_gpus_that_are_missing_or_apart_or_lack_cupy(monkeypatch):
    cuda = Settings({}, device="cuda")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(gpus, "_count", lambda _: 0)
    assert only(gpus.check_gpus(cuda)).level == "fail"

    monkeypatch.setattr(gpus, "_count", lambda _: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: b != 2)
    found, apart = gpus.check_gpus(cuda)
    assert "3 x H100" in found.text and apart.level == "warn" and " 0-2, 1-2:" in apart.text

    monkeypatch.setitem(sys.modules, "cupy", None)
    assert only(gpus.check_cupy(cuda)).fix.endswith("pip install cupy-cuda13x")

    def load(_):
        raise OSError("libnvrtc.so.12: cannot open")

    monkeypatch.setitem(sys.modules, "cupy", object())
    monkeypatch.setattr(gpus.kernel, "load", load)
    monkeypatch.setattr(gpus, "packages_distributions", lambda: {"cupy": ["cupy-cuda12x"]})
    build, kernel = gpus.check_cupy(cuda)
    assert (build.level, kernel.level) == ("warn", "fail")
    assert kernel.fix == "Run: pip uninstall cupy-cuda12x; pip install cupy-cuda13x"


@pytest.mark.parametrize("kind", ["file", "redis", "mooncake"])
def test_a_store_keeps_its_entries(kind, tmp_path):
    with place(kind, tmp_path) as (options, _):
        if kind == "file":
            options["store_size"] = "1MiB"  # which these entries fill
        elif kind == "mooncake":
            assert only(check_store(cpu(**options))).level == "warn"  # nobody lends yet
        with closing(open_store(Options.parse(options), rank=True)) as store:
            keys, value = [bytes([i]) * 32 for i in range(4)], memoryview(bytearray(256 << 10))
            store.pin(value)
            store.put(keys, [value] * 4, [time.time_ns() - 10**9] * 4)
            found = only(check_store(cpu(**options)))
            assert found.level == "ok", found
            assert sorted(dict(store.entries())) == keys and PASSWORD not in found.text


def test_stores_that_do_not_work(tmp_path):
    (tmp_path / "file").touch()
    assert only(check_store(cpu(store=f"file://{tmp_path}/file/kv"))).level == "fail"
    with place("redis", tmp_path) as (_, server):
        found = only(check_store(cpu(store=f"redis://:hunter2@127.0.0.1:{server.port}")))
    assert found.level == "fail" and "password" in found.text and "hunter2" not in str(found)


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def peer(hosts):
    """The command, listening on the first host until Ctrl-C."""
    flags = ["--listen", "--json", f"--host={hosts[0].address}", "--ports=9000-9005"]
    with hosts[0].entered():
        process = subprocess.Popen([*DOCTOR, *flags], stdout=subprocess.PIPE)
    with process:
        try:
            found = json.loads(process.stdout.readline())["findings"][-1]
            assert found["text"].endswith(f"kvconn doctor --peer {hosts[0].address}:9000"), found
            yield found["facts"]["peer"]
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


def visit(hosts, peer, **options):
    with hosts[1].entered():
        found = only(check_peer(cpu(**{"timeout": 2} | options), peer))
    assert found.level == "fail" and found.fix
    return found


def test_between_hosts_after_strangers_have_called(hosts, peer, doctor):
    with hosts[1].entered(), ExitStack() as stack:
        for data in b"", b"GET / HTTP/1.1\r\n\r\n", os.urandom(48):
            stranger = stack.enter_context(sockets.dial(peer, 10))
            stranger.sendall(data)
        assert len(stranger.makefile("rb").read()) == 48  # a nonce and a proof, then a hang-up
        status, found = doctor("--peer", peer)
    assert status == 0 and found["hand-off"].facts["backend"] == "tcp"
    assert "not shm: the prefiller is on another host" in found["back end"].text
    assert "5 more of its ports" in found["peer"].text


def test_a_peer_out_of_reach(hosts, peer):
    assert "--listen --host" in visit(hosts, f"{hosts[0].address}:8999").fix
    assert visit(hosts, "10.77.0.3:9000", timeout=0.2).facts == {"cause": "unreachable"}
    assert visit(hosts, "127.0.0.1:9000").facts == {"cause": "loopback"}


def test_a_port_that_is_not_a_doctors(hosts):
    with hosts[0].entered(), socket.create_server((hosts[0].address, 8000)):
        found = visit(hosts, f"{hosts[0].address}:8000", timeout=0.2)
    assert found.facts == {"cause": "no doctor"}


def test_another_secret(hosts, peer, monkeypatch):
    monkeypatch.setenv("KVCONN_SECRET", "x" * 32)
    assert visit(hosts, peer).facts == {"cause": "secret"}


def test_other_versions(hosts, peer, monkeypatch):
    ours = meeting.own_versions()
    monkeypatch.setattr(meeting, "own_versions", lambda: meeting.Versions(ours.wire + 1, "9.0"))
    found = visit(hosts, peer)
    assert (
        found.facts == {"cause": "version"} and f"{ours.package}, and this host 9.0" in found.text
    )

    monkeypatch.setattr(meeting, "own_versions", lambda: ours._replace(package="9.0"))
    with hosts[1].entered(), closing(check_peer(cpu(), peer)) as findings:
        assert [next(findings).level, next(findings).level] == ["warn", "ok"]


@pytest.mark.parametrize(("shut", "named"), [("9002", "9002"), ("9004-9005", "9004, 9005")])
def test_a_firewall_that_passes_only_some_ports(hosts, peer, shut, named):
    rule = "ipproto", "tcp", "sport", shut, "blackhole"
    ip("-n", hosts[0].name, "rule", "add", *rule)
    try:
        found = visit(hosts, peer)
    finally:
        ip("-n", hosts[0].name, "rule", "delete", *rule)
    assert found.facts == {"cause": "firewall"} and found.text.endswith(f"not on {named}")


def forward(server, far):
    """One connection, as a tunnel or a published port carries it."""

    def pump(source, dest):
        with suppress(OSError):
            while data := source.recv(4096):
                dest.sendall(data)

    with server.accept()[0] as near:
        threading.Thread(target=pump, args=(far, near), daemon=True).start()
        pump(near, far)


@pytest.mark.parametrize(("own", "cause"), [(None, "loopback"), ("10.78.0.1", "address")])
def test_a_prefiller_behind_a_forwarded_port(hosts, own, cause):
    with ExitStack() as stack:
        with hosts[0].entered():
            if own:
                ip("address", "add", f"{own}/32", "dev", "lo")
            listening = stack.enter_context(closing(Listening(cpu(host=own))))
            server = stack.enter_context(socket.create_server((hosts[0].address, 0)))
            far = stack.enter_context(sockets.dial(listening.place, 10))
        assert listening.invitation().level == ("ok" if own else "warn")
        threading.Thread(target=forward, args=(server, far), daemon=True).start()
        found = visit(hosts, f"{hosts[0].address}:{server.getsockname()[1]}")
    assert found.facts == {"cause": cause}

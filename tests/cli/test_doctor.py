"""`kvconn doctor`: its settings, its checks, its hand-off, and each fault between two hosts."""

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
from kvconn.cli.doctor import checks, command, engine, handoff, local, rdma, remote
from kvconn.cli.doctor.report import Finding, Report
from kvconn.cli.doctor.settings import Settings, read_settings
from kvconn.cli.doctor.store import check_store
from kvconn.config.options import Options
from kvconn.handoff.transports.nixl import agent, devices
from kvconn.net import sockets
from kvconn.store.backends import open_store
from tests.helpers.hosts import ip, two_hosts
from tests.helpers.store.needs import need_cryptography
from tests.helpers.store.places import PASSWORD, place
from tests.helpers.transports import allow_ucx_tcp

DOCTOR = [sys.executable, "-m", "kvconn", "doctor"]


def on_cpu(**options):
    return Settings(Options.parse(options), device="cpu")


def only(findings):
    (finding,) = findings
    return finding


def by_check(report):
    return {fields["check"]: Finding(**fields) for fields in report["findings"]}


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Return a function that runs the command, except for its slow check of vLLM.

    The function returns the exit status, and the findings by the name of their check.
    """
    monkeypatch.delitem(checks.CHECKS, "vllm")

    def run(*flags):
        status = cli.main(["doctor", "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        print(*report["findings"], sep="\n")
        return status, by_check(report)

    return run


# The whole command


@pytest.mark.slow
def test_a_healthy_host(device, tmp_path):
    flags = ["--json", f"--device={device}", f"--store=file://{tmp_path}/new/store"]
    finished = subprocess.run([*DOCTOR, *flags], capture_output=True, text=True)
    print(finished.stdout, finished.stderr)
    assert finished.returncode == 0

    found = by_check(json.loads(finished.stdout))
    expected = {"memory", "secret", "network", "store", "back end", "hand-off"}
    if device == "cuda":
        expected |= {"gpu", "cupy", "nccl", "gpu pair"}
    if importlib.util.find_spec("vllm"):
        expected |= {"vllm", "plugin"}
    if importlib.util.find_spec("nixl"):
        expected.add("nixl")
    if not devices.rdma_support().obstacle:
        expected.add("rdma")
        expected.discard("nixl")  # It is then a note, since host is not set.
    assert {name for name in found if found[name].level == "ok"} == expected
    facts = found["hand-off"].facts
    assert facts["backend"] == ("shm" if device == "cuda" else "shm-ring")
    assert facts["bytes"] == 32 << 20
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tcp", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_the_engines_json_decides_the_transport(doctor, backend):
    config = {"kv_connector": "kvconn", "kv_connector_extra_config": {"backend": backend}}
    status, found = doctor("--kv-transfer-config", json.dumps(config))
    assert status == 0
    assert found["hand-off"].facts["backend"] == backend
    assert "not shm: " in found["back end"].text


@pytest.mark.slow
def test_encryption_is_tried_though_this_host_would_use_shm(doctor):
    status, found = doctor("--encrypt", "--device=cpu")
    assert status == 0
    assert found["tls"].level == "ok"
    assert found["hand-off"].facts["backend"] == "shm-ring"
    assert found["encrypt"].level == "ok"
    assert found["encrypt"].facts["backend"] == "tcp"


def test_a_failure_has_a_fix_and_sets_the_status(doctor, tmp_path):
    (tmp_path / "secret").write_text("short")
    status, found = doctor(f"--secret-file={tmp_path}/secret", "--host=10.77.9.9", "--device=cpu")
    assert status == 1
    assert "openssl" in found["secret"].fix
    assert "subnet" in found["network"].fix
    assert found["memory"].level == "ok"
    assert found["hand-off"].level == "note"


def test_the_file_for_a_bug_report_has_the_findings_and_no_secret(doctor, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "run_in_child", run_in_this_process)
    monkeypatch.setenv("KVCONN_SECRET", "hunter1" * 8)
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    path = tmp_path / "report.json"
    with socket.socket() as refuses:
        refuses.bind(("127.0.0.1", 0))
        store = f"redis://:hunter3@127.0.0.1:{refuses.getsockname()[1]}"
        options = {"store": store, "backend": "store", "store_namespace": "hunter4", "lease": 5}
        config = json.dumps({"kv_connector_extra_config": options})
        _, found = doctor("--device=cpu", f"--kv-transfer-config={config}", f"--report={path}")
    assert "hunter" not in path.read_text()
    written = json.loads(path.read_text())
    assert by_check(written) == found
    assert found["store"].level == "fail"
    assert written["options"] == options | {"store": "redis", "store_namespace": "(set)"}
    assert written["environment"]["NCCL_P2P_DISABLE"] == "1"
    assert written["packages"]["torch"]


def run_in_this_process(some, settings):
    return [finding for check in some.values() for finding in check(settings)]


def test_a_report_that_cannot_be_written_fails_before_any_check(tmp_path, capsys):
    assert cli.main(["doctor", f"--report={tmp_path}/missing/report.json"]) == 1
    printed = capsys.readouterr()
    assert "--report: cannot write" in printed.err
    assert not printed.out


def crash(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(_):
    time.sleep(600)


@pytest.mark.slow
def test_a_check_that_crashes_or_hangs_stops_no_other(monkeypatch):
    some = {"a": crash, "memory": local.check_memory, "b": hang, "secret": local.check_secret}
    found = []
    for finding in checks.run_in_child(some, on_cpu()):
        next_check_hangs = finding.check == "memory"
        monkeypatch.setattr(checks, "CHECK_SECONDS", 0.2 if next_check_hangs else 120)
        found.append(finding)
    assert [finding.level for finding in found] == ["fail", "ok", "fail", "ok"]
    assert "died" in found[0].text
    assert "did not answer" in found[2].text


def test_the_text_hides_passwords_and_indents_fixes(capsys):
    report = Report(as_json=False)
    report.add([Finding("store", "warn", "redis://:hunter2@h is slow", "Wait.")])
    assert report.finish() == 0
    assert capsys.readouterr().out == f"warn  store     redis://***@h is slow\n{'':16}Fix: Wait.\n"


# Settings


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
    ours = {
        "kv_connector": "kvconn",
        "kv_connector_extra_config": {"lease": 5, "backend": "shm"},
        "kv_port": 21001,
    }
    children = {"connectors": [{"kv_connector": "NixlConnector"}, ours]}
    config = {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
    settings = read_settings(json.dumps(config), {"backend": "tcp", "lease": None}, device=None)
    assert settings.options == Options(backend="tcp", lease=5)


# The checks of this host


@pytest.mark.parametrize(("mode", "level"), [(0o644, "warn"), (0o640, "ok")])
def test_a_secret_that_others_can_read(mode, level, tmp_path):
    path = tmp_path / "secret"
    path.write_text("x" * 32)
    path.chmod(mode)
    assert only(local.check_secret(on_cpu(secret_file=path))).level == level


def test_ports_that_are_taken():
    with socket.create_server(("127.0.0.1", 0)) as server:
        settings = on_cpu(ports=server.getsockname()[1])
        _, ports = local.check_network(settings)
        assert ports.level == "warn"
        assert "in use" in ports.text
        with pytest.raises(ValueError, match="needs 3 free ports"):
            remote.DoctorListener(settings)


def pretend_rdma(monkeypatch, folder, state):
    """Make the checks see one RoCE device, in a folder that is laid out as the kernel's is."""
    port = folder / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    for name, text in {"state": state, "link_layer": "Ethernet", "rate": "400 Gb/sec"}.items():
        (port / name).write_text(f"{text}\n")
    monkeypatch.setattr(devices, "SYSFS", folder)
    monkeypatch.setattr(devices, "DEVICE_FILES", folder)


@pytest.mark.parametrize(("state", "level"), [("4: ACTIVE", "ok"), ("1: DOWN", "warn")])
def test_rdma_devices_are_listed(state, level, monkeypatch, tmp_path):
    pretend_rdma(monkeypatch, tmp_path, state)
    finding = only(rdma.check_rdma(on_cpu()))
    assert finding.level == level
    assert finding.text.endswith(f"mlx5_0:1 is {state[3:]}, Ethernet, 400 Gb/sec")
    assert only(finding.facts["rdma_devices"])["name"] == "mlx5_0:1"


@pytest.mark.parametrize(
    ("state", "options", "with_nixl", "without_nixl"),
    [
        ("4: ACTIVE", {"host": "127.0.0.1"}, "warn", "warn"),
        ("4: ACTIVE", {}, "note", "warn"),
        ("4: ACTIVE", {"host": "127.0.0.1", "encrypt": True}, "ok", "note"),
        ("4: ACTIVE", {"host": "127.0.0.1", "backend": "nixl"}, "fail", "fail"),
        ("4: ACTIVE", {"backend": "nixl"}, "warn", "fail"),
        ("1: DOWN", {"host": "127.0.0.1", "backend": "nixl"}, "warn", "fail"),
        ("1: DOWN", {"host": "127.0.0.1"}, "ok", "note"),
    ],
)
def test_nixl_matters_as_much_as_engines_would_use_it(
    state, options, with_nixl, without_nixl, monkeypatch, tmp_path
):
    """UCX cannot open the pretended device. tests/verbs has one that it can."""
    pytest.importorskip("nixl")
    monkeypatch.setenv("UCX_NET_DEVICES", "none")  # This keeps it from any real one.
    pretend_rdma(monkeypatch, tmp_path, state)
    assert only(rdma.check_nixl(on_cpu(**options))).level == with_nixl
    monkeypatch.setitem(sys.modules, "nixl._bindings", None)
    agent.load.cache_clear()
    assert only(rdma.check_nixl(on_cpu(**options))).level == without_nixl


def test_a_ucx_tls_that_keeps_auto_from_nixl_is_a_warning(monkeypatch, tmp_path):
    pytest.importorskip("nixl")
    monkeypatch.setenv("UCX_TLS", "all")
    pretend_rdma(monkeypatch, tmp_path, "4: ACTIVE")
    finding = only(rdma.check_nixl(on_cpu(host="127.0.0.1")))
    assert finding.level == "warn"
    assert finding.fix == "Unset UCX_TLS."


def test_without_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert only(engine.check_vllm(on_cpu())).level == "note"


def pretend_gpus(monkeypatch, count):
    """Make the checks see a CUDA 13 torch with `count` GPUs. Return settings that ask for them."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(local, "_gpu_count", lambda _: count)
    return Settings(Options(), device="cuda")


def test_a_gpu_that_is_asked_for_and_missing(monkeypatch):
    settings = pretend_gpus(monkeypatch, 0)
    assert only(local.check_gpus(settings)).level == "fail"


def test_gpus_without_peer_access(monkeypatch):
    settings = pretend_gpus(monkeypatch, 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: b != 2)
    models, access = local.check_gpus(settings)
    assert "3 x H100" in models.text
    assert access.level == "warn"
    assert " 0-2, 1-2:" in access.text


def test_gpus_without_cupy(monkeypatch):
    settings = pretend_gpus(monkeypatch, 3)
    monkeypatch.setitem(sys.modules, "cupy", None)
    finding = only(local.check_cupy(settings))
    assert "import of cupy halted" in finding.text
    assert finding.fix.endswith("pip install cupy-cuda13x")


def test_a_cupy_for_another_cuda(monkeypatch):
    def fail_to_load(_):
        raise OSError("libnvrtc.so.12: cannot open")

    settings = pretend_gpus(monkeypatch, 3)
    monkeypatch.setitem(sys.modules, "cupy", object())
    monkeypatch.setattr(local.kernel, "load", fail_to_load)
    monkeypatch.setattr(local, "packages_distributions", lambda: {"cupy": ["cupy-cuda12x"]})
    build, kernel = local.check_cupy(settings)
    assert build.level == "warn"
    assert kernel.level == "fail"
    assert kernel.fix == "Run: pip uninstall cupy-cuda12x; pip install cupy-cuda13x"


# The store


@pytest.mark.parametrize(
    "kind", ["file", "redis", pytest.param("mooncake", marks=pytest.mark.slow)]
)
def test_a_store_keeps_its_entries(kind, tmp_path):
    keys = [bytes([number]) * 32 for number in range(4)]
    value = memoryview(bytearray(256 << 10))
    a_second_ago = time.time_ns() - 10**9
    with place(kind, tmp_path) as (options, _):
        if kind == "file":
            options["store_size"] = "1MiB"  # The four entries fill it.
        elif kind == "mooncake":
            # No client has contributed memory yet.
            assert only(check_store(on_cpu(**options))).level == "warn"
        with closing(open_store(Options.parse(options), moves_kv=True)) as store:
            store.pin(value)
            store.put(keys, [value] * 4, [a_second_ago] * 4)
            finding = only(check_store(on_cpu(**options)))
            assert finding.level == "ok", finding
            assert sorted(dict(store.entries())) == keys
            assert PASSWORD not in finding.text


@pytest.mark.slow
def test_each_tier_has_a_finding_of_its_own(tmp_path):
    need_cryptography()
    with place("s3", tmp_path) as (options, relay):
        no_bucket = options["store"].replace("s3://", "s3://no-")
        urls = [f"file://{tmp_path}", no_bucket, options["store"]]
        findings = list(check_store(on_cpu(store=urls, encrypt=True, timeout=60)))
        assert [finding.level for finding in findings] == ["ok", "fail", "ok"]
        assert all(url in finding.text for url, finding in zip(urls, findings, strict=True))
        assert "no such bucket" in findings[1].text
        assert relay.count("PUT") == 1
        assert not relay.server.names(relay.prefix)


def test_a_secret_from_a_pipe_seals_every_tier(tmp_path):
    need_cryptography()
    read_end, write_end = os.pipe()
    with open(write_end, "w") as pipe:
        pipe.write(os.urandom(32).hex())
    urls = [f"file://{tmp_path}/near", f"file://{tmp_path}/far"]
    with open(read_end):
        settings = on_cpu(store=urls, encrypt=True, secret_file=f"/dev/fd/{read_end}")
        assert [finding.level for finding in check_store(settings)] == ["ok", "ok"]


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert only(check_store(on_cpu(store=f"file://{tmp_path}/file/kv"))).level == "fail"


def test_a_wrong_redis_password(tmp_path):
    with place("redis", tmp_path) as (_, server):
        finding = only(check_store(on_cpu(store=f"redis://:hunter2@127.0.0.1:{server.port}")))
    assert finding.level == "fail"
    assert "password" in finding.text
    assert "hunter2" not in str(finding)


# The hand-off


class InProcess:
    """An object in this process that is called as a Child is."""

    def __init__(self, target):
        self.target = target

    def call(self, method, *args, timeout):
        return getattr(self.target, method)(*args)


@pytest.mark.usefixtures("capfd")  # It restores the standard output that each side redirects.
def test_a_byte_that_changes_on_a_later_run_is_found():
    with (
        closing(handoff.DoctorPrefiller(on_cpu(), env={})) as prefiller,
        closing(handoff.DoctorDecoder(on_cpu(), env={})) as decoder,
    ):
        flipped_bits = iter([0, 1])
        last_page = prefiller.sample.pages[-1, prefiller.sample.blocks[-1]]

        def offer():
            last_page[-1] ^= next(flipped_bits)
            return prefiller.offer()

        finding = only(handoff.measure(InProcess(decoder), offer, prefiller.digest(), "they"))
    assert finding.level == "fail"
    assert "not those that were sent" in finding.text


# Two hosts. The listener is on hosts[0], and the doctor that calls it on hosts[1].


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def peer(hosts):
    """Run `kvconn doctor --listen`, give its address, and stop it with Ctrl-C."""
    flags = ["--listen", "--json", f"--host={hosts[0].address}", "--ports=9000-9005"]
    with hosts[0].entered():
        process = subprocess.Popen([*DOCTOR, *flags], stdout=subprocess.PIPE)
    with process:
        try:
            invitation = Finding(**json.loads(process.stdout.readline())["findings"][-1])
            expected = f"kvconn doctor --peer {hosts[0].address}:9000"
            assert invitation.text.endswith(expected), invitation
            yield invitation.facts["peer"]
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


def peer_failure(hosts, address, timeout=2, **options):
    """Check the path to `address`, and return the one failure that this must find."""
    with hosts[1].entered():
        finding = only(remote.check_peer(on_cpu(timeout=timeout, **options), address))
    assert finding.level == "fail"
    assert finding.fix
    return finding


@pytest.mark.slow
def test_between_hosts_after_strangers_have_called(hosts, peer, doctor):
    with hosts[1].entered(), ExitStack() as stack:
        for data in (b"", b"GET / HTTP/1.1\r\n\r\n", os.urandom(48)):
            stranger = stack.enter_context(sockets.dial(peer, 10))
            stranger.sendall(data)
        # The last stranger gets a nonce and a proof, and then the listener hangs up.
        assert len(stranger.makefile("rb").read()) == 48
        status, found = doctor("--peer", peer)
    assert status == 0
    assert found["hand-off"].facts["backend"] == "tcp"
    assert "not shm: the prefiller is on another host" in found["back end"].text
    assert "5 more of its ports" in found["peer"].text


@pytest.mark.slow
def test_between_hosts_that_encrypt_and_that_differ_in_it(hosts, peer):
    with hosts[0].entered():
        listener = remote.DoctorListener(on_cpu(host=hosts[0].address, encrypt=True))
    address = listener.address
    with closing(listener), hosts[1].entered():
        found = {each.check: each for each in remote.check_peer(on_cpu(encrypt=True), address)}
        in_the_clear = peer_failure(hosts, address)
    assert {finding.level for finding in found.values()} == {"ok"}
    assert "encrypted with TLS 1.3" in found["peer"].text
    assert "encrypted with TLS 1.3" in found["back end"].text
    assert in_the_clear.facts == {"cause": "encrypt"}
    assert f"only {address} has" in in_the_clear.text
    assert "only this host has" in peer_failure(hosts, peer, encrypt=True).text


@pytest.mark.slow
def test_nixl_to_a_peer_is_measured_with_a_warning_if_it_uses_tcp(monkeypatch):
    """This stays on loopback, since UCX finds interfaces in /sys, which shows no namespace's."""
    pytest.importorskip("nixl")
    monkeypatch.setattr(handoff, "MAX_LOADS", 2)
    allow_ucx_tcp(monkeypatch)
    settings = on_cpu(backend="nixl")
    with closing(remote.DoctorListener(settings)) as listener:
        found = {each.check: each for each in remote.check_peer(settings, listener.address)}
    assert found["back end"].level == "warn"
    assert "over TCP" in found["back end"].text
    assert "UCX_TLS" in found["back end"].fix
    assert found["hand-off"].facts["backend"] == "nixl"


@pytest.mark.slow
@pytest.mark.usefixtures("peer")
def test_an_unreachable_peer(hosts):
    closed_port = peer_failure(hosts, f"{hosts[0].address}:8999")
    assert "--listen --host" in closed_port.fix
    no_such_host = peer_failure(hosts, "10.77.0.3:9000", timeout=0.2)
    assert no_such_host.facts == {"cause": "unreachable"}
    assert peer_failure(hosts, "127.0.0.1:9000").facts == {"cause": "loopback"}


def test_a_port_that_is_not_a_doctors(hosts):
    with hosts[0].entered(), socket.create_server((hosts[0].address, 8000)):
        finding = peer_failure(hosts, f"{hosts[0].address}:8000", timeout=0.2)
    assert finding.facts == {"cause": "no doctor"}


@pytest.mark.slow
def test_another_secret(hosts, peer, monkeypatch):
    monkeypatch.setenv("KVCONN_SECRET", "x" * 32)
    assert peer_failure(hosts, peer).facts == {"cause": "secret"}


@pytest.mark.slow
def test_another_wire_version(hosts, peer, monkeypatch):
    real = remote.own_versions()
    monkeypatch.setattr(remote, "own_versions", lambda: remote.Versions(real.wire + 1, "9.0"))
    finding = peer_failure(hosts, peer)
    assert finding.facts == {"cause": "version"}
    assert f"{real.package}, and this host 9.0" in finding.text


@pytest.mark.slow
def test_another_release_with_the_same_wire_version(hosts, peer, monkeypatch):
    real = remote.own_versions()
    monkeypatch.setattr(remote, "own_versions", lambda: real._replace(package="9.0"))
    with hosts[1].entered(), closing(remote.check_peer(on_cpu(), peer)) as findings:
        assert next(findings).level == "warn"
        assert next(findings).level == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(("blocked", "named"), [("9002", "9002"), ("9004-9005", "9004, 9005")])
def test_a_firewall_that_passes_only_some_ports(hosts, peer, blocked, named):
    rule = ["ipproto", "tcp", "sport", blocked, "blackhole"]
    ip("-n", hosts[0].name, "rule", "add", *rule)
    try:
        finding = peer_failure(hosts, peer)
    finally:
        ip("-n", hosts[0].name, "rule", "delete", *rule)
    assert finding.facts == {"cause": "firewall"}
    assert finding.text.endswith(f"not on {named}")


def forward_one_connection(server, target):
    """Do what a tunnel or a container's published port does."""

    def copy(source, dest):
        with suppress(OSError):
            while data := source.recv(4096):
                dest.sendall(data)

    client, _ = server.accept()
    with client:
        threading.Thread(target=copy, args=(target, client), daemon=True).start()
        copy(client, target)


@pytest.mark.slow
@pytest.mark.parametrize(("private_ip", "cause"), [(None, "loopback"), ("10.78.0.1", "address")])
def test_a_prefiller_behind_a_forwarded_port(hosts, private_ip, cause):
    with ExitStack() as stack:
        with hosts[0].entered():
            if private_ip:
                ip("address", "add", f"{private_ip}/32", "dev", "lo")
            listener = stack.enter_context(closing(remote.DoctorListener(on_cpu(host=private_ip))))
            server = stack.enter_context(socket.create_server((hosts[0].address, 0)))
            target = stack.enter_context(sockets.dial(listener.address, 10))
        assert listener.invitation().level == ("ok" if private_ip else "warn")
        threading.Thread(target=forward_one_connection, args=(server, target), daemon=True).start()
        finding = peer_failure(hosts, f"{hosts[0].address}:{server.getsockname()[1]}")
    assert finding.facts == {"cause": cause}

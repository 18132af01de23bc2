"""The files in examples/deploy, as far as they can be checked without an engine.

tests/engines/vllm/test_monitoring.py runs their queries, and parses the engines' commands.
"""

import re
import tomllib
from urllib.parse import urlsplit

import kubernetes_validate
import pytest

from kvconn import cli
from kvconn.proxy import engine_metrics
from tests.helpers import ROOT, deploy
from tests.helpers.deploy import DEPLOY, EXIT_SECONDS, KUBERNETES, PROMETHEUS, Pod, read_yaml
from tests.helpers.prometheus import promtool

DOMAIN = ".kvconn.svc.cluster.local"


def service(host):
    """Return the specification of the Service that has this DNS name."""
    name = host.removesuffix(".").removesuffix(DOMAIN)
    return deploy.resources()["Service", name]["spec"]


@pytest.mark.parametrize(
    "command",
    ["check config prometheus.yml", "check rules alerts.yml", "test rules alerts_test.yml"],
)
def test_promtool_accepts(command):
    *words, name = command.split()
    status, output = promtool(*words, PROMETHEUS / name)
    assert status == 0, output


def test_every_alert_is_seen_to_fire_and_is_in_the_docs():
    names = {rule["alert"] for rule in deploy.alert_rules()}
    tests = read_yaml(PROMETHEUS / "alerts_test.yml")["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == names
    assert set(re.findall(r"`(Kvconn\w+)`", (ROOT / "docs/operations.md").read_text())) == names


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_manifests_fit_the_schema_of_kubernetes(version):
    listed = read_yaml(KUBERNETES / "kustomization.yaml")["resources"]
    assert {path.name for path in KUBERNETES.iterdir()} == {*listed, "kustomization.yaml"}
    for resource in deploy.resources().values():
        kubernetes_validate.validate(resource, version, strict=True)


@pytest.mark.parametrize("name", ["kvconn-prefiller", "kvconn-decoder", "kvconn-proxy"])
def test_each_deployment_has_a_disruption_budget(name):
    budget = deploy.resources()["PodDisruptionBudget", name]["spec"]
    assert budget["selector"]["matchLabels"] == Pod.of(name).labels


def test_the_proxys_command_finds_the_engines_and_drains_in_time(monkeypatch):
    pod = Pod.of("kvconn-proxy")
    for name, value in pod.env.items():
        monkeypatch.setenv(name, value)
    served = []
    monkeypatch.setattr("kvconn.proxy.server.serve", served.append)
    assert pod.command[0] == "kvconn"
    assert cli.main(pod.command[1:]) == 0

    (settings,) = served
    # `kubectl port-forward`, and `kvconn fleet` in the pod, call its loopback address.
    assert (settings.host, settings.port) == ("0.0.0.0", pod.port)
    assert settings.shutdown_delay + settings.shutdown_timeout <= pod.grace_seconds - EXIT_SECONDS
    assert settings.admin_key
    for (url,), name in (settings.prefill_dns, "prefiller"), (settings.decode_dns, "decoder"):
        engine = Pod.of(f"kvconn-{name}")
        headless = service(urlsplit(url).hostname)
        assert (headless["clusterIP"], headless["selector"]) == ("None", engine.labels)
        assert urlsplit(url).port == engine.port
        assert settings.secret == engine.env["KVCONN_SECRET"].encode()


def test_prometheus_finds_every_proxy_and_the_engines_once():
    proxy = Pod.of("kvconn-proxy")
    proxies, engines = read_yaml(PROMETHEUS / "prometheus.yml")["scrape_configs"]
    (discovery,) = proxies["dns_sd_configs"]
    headless = service(*discovery["names"])
    assert (headless["clusterIP"], headless["selector"]) == ("None", proxy.labels)
    assert headless["publishNotReadyAddresses"]
    assert discovery["port"] == proxy.port

    (target,) = engines["static_configs"][0]["targets"]
    host, _, port = target.partition(":")
    assert service(host) == headless  # The clients' Service is empty while no decoder is healthy.
    assert int(port) == proxy.port
    assert engines["metrics_path"] == engine_metrics.PATH


def test_the_dockerfile_copies_what_the_wheel_needs_and_names_real_extras():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", pyproject["project"]["readme"]}
    needed |= {*wheel["packages"], *wheel["force-include"]}
    copied = re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE)
    assert set(" ".join(copied).split()) == needed

    cuda_extra = re.search(r"ARG CUDA_EXTRA=(\w+)", dockerfile)[1]
    extras = re.search(r"kvconn\[(.*)\]", dockerfile)[1].replace("${CUDA_EXTRA}", cuda_extra)
    assert set(extras.split(",")) <= pyproject["project"]["optional-dependencies"].keys()

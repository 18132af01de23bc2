"""Reading the files in examples/deploy."""

import json
import re
from typing import NamedTuple

import yaml

from tests.helpers import ROOT

DEPLOY = ROOT / "examples/deploy"
PROMETHEUS = DEPLOY / "prometheus"
KUBERNETES = DEPLOY / "kubernetes"

POD_IP = "10.1.2.3"
EXIT_SECONDS = 15  # docs/operations.md asks for this much time between a drain's end and SIGKILL.
_POD_FIELDS = {"status.podIP": POD_IP, "metadata.namespace": "kvconn"}


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def alert_rules():
    groups = read_yaml(PROMETHEUS / "alerts.yml")["groups"]
    return [rule for group in groups for rule in group["rules"]]


def panels():
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def resources():
    """Return the Kubernetes objects that the kustomization lists, by kind and name."""
    files = read_yaml(KUBERNETES / "kustomization.yaml")["resources"]
    return {
        (resource["kind"], resource["metadata"]["name"]): resource
        for name in files
        for resource in yaml.safe_load_all((KUBERNETES / name).read_text())
    }


class Pod(NamedTuple):
    """What Kubernetes would run for one of the Deployments."""

    labels: dict
    command: list
    env: dict
    port: int
    grace_seconds: int

    @classmethod
    def of(cls, name):
        template = resources()["Deployment", name]["spec"]["template"]
        (container,) = template["spec"]["containers"]
        (port,) = container["ports"]
        env = {variable["name"]: _value(variable) for variable in container["env"]}
        words = container["command"] + container["args"]
        return cls(
            labels=template["metadata"]["labels"],
            command=[re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words],
            env=env,
            port=port["containerPort"],
            grace_seconds=template["spec"]["terminationGracePeriodSeconds"],
        )


def _value(variable):
    if "value" in variable:
        return variable["value"]
    source = variable["valueFrom"]
    if "fieldRef" in source:
        return _POD_FIELDS[source["fieldRef"]["fieldPath"]]
    return "the-{key}-in-the-secret-{name}".format_map(source["secretKeyRef"])

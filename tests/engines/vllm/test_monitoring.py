"""examples/deploy before real engines: a real Prometheus scrapes them through a real proxy.

The alerts' and the dashboard's queries must find data there, which they cannot if a metric or a
label is misspelt.
"""

import json
import math
import re
import time
from contextlib import ExitStack

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvconn import cli
from kvconn.config.options import Options
from kvconn.proxy.record import RequestOutcome
from tests.helpers import deploy
from tests.helpers.deploy import EXIT_SECONDS, POD_IP, PROMETHEUS, Pod, read_yaml
from tests.helpers.models import random_prompt
from tests.helpers.peers import until
from tests.helpers.prometheus import Prometheus, assert_valid_page
from tests.helpers.vllm.proxies import Proxy

pytestmark = pytest.mark.engine

SELECTOR = re.compile(r"\b(?:up|kvconn_proxy_\w+|vllm:\w+)\b(?:\{[^}]*\})?")
THRESHOLD = re.compile(r"(?:==|>) [\d.]+$")
LABEL_IN_TEXT = re.compile(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}")


class Site(ExitStack):
    """A proxy before the shared pair, and a Prometheus with the example's jobs and alerts."""

    def start(self, pair, folder):
        self.pair = pair
        proxy = Proxy(folder / "proxy.log", [pair.prefiller], [pair.decoder], "--max-requests=1")
        self.proxy = self.enter_context(proxy)
        self.prometheus = Prometheus(self._configure(folder))
        self.callback(self.prometheus.stop)
        self.proxy.wait_healthy(1, 1)
        until(self.prometheus.is_ready, 60)

    def _configure(self, folder):
        """Write the example's files with this proxy as the target, and with no long waits."""
        config = read_yaml(PROMETHEUS / "prometheus.yml")
        config["global"] = dict.fromkeys(config["global"], "1s")
        for job in config["scrape_configs"]:
            job.pop("dns_sd_configs", None)
            job["static_configs"] = [{"targets": [f"127.0.0.1:{self.proxy.port}"]}]
        rules = [rule | {"for": "0s"} for rule in deploy.alert_rules()]
        groups = {"groups": [{"name": "all", "rules": rules}]}
        (folder / config["rule_files"][0]).write_text(yaml.safe_dump(groups))
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        return folder / "prometheus.yml"

    def wait_for_scrapes(self):
        """Wait until both jobs have had a scrape that succeeded and began after this moment."""
        query = f"timestamp(up) > {time.time()} and up == 1"

        def both_scrapes():
            scrapes = self.prometheus.query(query)
            return scrapes if len(scrapes) == 2 else None

        # Queries look at this moment, since a later scrape that is too slow hides every series.
        self._scraped_at = max(began for _, began in until(both_scrapes, 90))

    def query(self, expression):
        return self.prometheus.query(expression, self._scraped_at)

    def firing(self):
        alerts = self.prometheus.api("alerts")["alerts"]
        return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}

    def move(self, action, *engines):
        """Run `kvconn proxy join` or `leave` for these engines."""
        roles = {self.pair.prefiller: "--prefill", self.pair.decoder: "--decode"}
        flags = [f"{roles[engine]}={engine.url}" for engine in engines]
        assert cli.main(["proxy", action, self.proxy.url, *flags]) == 0

    def stream(self, seed, **fields):
        """Send a streamed request, and return its status once the proxy has done with it."""
        body = {"model": "m", "prompt": random_prompt(40, seed), "max_tokens": 4}
        body |= {"ignore_eos": True, "stream": True, **fields}
        status = self.proxy.try_call("/v1/completions", 90, json.dumps(body).encode()).status
        until(lambda: self.proxy.total("in_flight") == 0, 30)
        return status

    def provoke_everything(self, seed):
        """Make a hand-off, a skipped and a failed one, a miss, a refusal and a failed request."""
        prefiller, decoder = self.pair.prefiller, self.pair.decoder
        loaded = decoder.loaded_tokens()
        assert self.stream(f"handed off {seed}") == 200
        until(lambda: decoder.loaded_tokens() > loaded, 30)
        assert self.stream(f"skipped {seed}", echo=True) == 200
        self.pair.decode(random_prompt(40, f"missed {seed}"), {"do_remote_prefill": True}, 0)

        with self.proxy.send("/health") as holder:
            holder.getresponse().read()
            holder.putrequest("POST", "/v1/completions")  # Its body never comes.
            holder.putheader("Content-Type", "application/json")
            holder.putheader("Content-Length", "2")
            holder.endheaders()
            until(lambda: self.proxy.total("in_flight") == 1, 30)
            assert self.proxy.try_call("/v1/completions", 90, b"{}").status == 429
        until(lambda: self.proxy.total("in_flight") == 0, 30)

        self.move("leave", prefiller)
        assert self.stream(f"alone {seed}") == 200
        self.move("leave", decoder)
        assert self.stream(f"unserved {seed}") == 503
        self.move("join", prefiller, decoder)
        self.proxy.wait_healthy(1, 1)

    def assert_has_data(self, expression, text):
        """Assert that the query and each of its selectors find series, with the labels it names.

        `text` is a legend or a summary, which may name labels too.
        """
        for selector in SELECTOR.findall(expression):
            assert self.query(selector), f"{selector} matches nothing"
        for outcomes in re.findall(r'outcome=~"(.*?)"', expression):
            assert set(outcomes.split("|")) <= set(RequestOutcome), expression
        for metric, label, value in re.findall(r'([\w:]+)\{(\w+)!="(.*?)"\}', expression):
            assert self.query(f'{metric}{{{label}="{value}"}}'), expression

        series = self.query(expression)
        assert any(math.isfinite(value) for _, value in series), f"{expression} has no number"
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression)))
        named = {*grouped, *LABEL_IN_TEXT.findall(text)} - {"le"}
        for labels, _ in series:
            assert named <= labels.keys(), f"{expression} lacks a label"


@pytest.fixture(scope="module")
def site(shared_pair, tmp_path_factory):
    with Site() as site:
        site.start(shared_pair, tmp_path_factory.mktemp("monitoring"))
        # A counter with labels appears at its first event, and has a rate only after another.
        for seed in range(2):
            site.provoke_everything(seed)
            site.wait_for_scrapes()
        yield site
        shared_pair.wait_free()


def series_of(page):
    """Return the type, the name and the labels of each sample on a page."""
    return {
        (family.type, sample.name, frozenset(sample.labels.items()))
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }


def test_one_page_has_every_series_of_both_engines(site):
    expected = set()
    for role, engine in ("prefill", site.pair.prefiller), ("decode", site.pair.decoder):
        added = {("role", role), ("url", engine.url)}
        own = series_of(engine.call("/metrics"))
        expected |= {(kind, name, labels | added) for kind, name, labels in own}
        expected.add(("gauge", "kvconn_proxy_engine_scraped", frozenset(added)))
    page = site.proxy.call("/metrics/engines")
    assert_valid_page(page)
    assert series_of(page) == expected


@pytest.mark.parametrize("rule", deploy.alert_rules(), ids=lambda rule: rule["alert"])
def test_an_alerts_query_has_data(site, rule):
    site.assert_has_data(THRESHOLD.sub("", rule["expr"]), rule["annotations"]["summary"])


@pytest.mark.parametrize("panel", deploy.panels(), ids=lambda panel: panel["title"])
def test_a_panels_queries_have_data(site, panel):
    for target in panel["targets"]:
        expression = target["expr"].replace("$__rate_interval", "10m")
        site.assert_has_data(expression, target["legendFormat"])


@pytest.mark.parametrize(
    ("expression", "legend"),
    [
        ("sum(vllm:kvconn_failure_total) or vector(0)", ""),
        ('kvconn_proxy_engines{role="prefiller"}', ""),
        ('kvconn_proxy_requests_total{outcome=~"ok|brokn"}', ""),
        ('kvconn_proxy_hand_offs_total{way!="skiped"}', ""),
        ("sum by (rol) (vllm:num_requests_waiting)", ""),
        ("sum by (role) (vllm:num_requests_waiting)", "{{url}}"),
    ],
)
def test_a_misspelt_query_is_caught(site, expression, legend):
    with pytest.raises(AssertionError):
        site.assert_has_data(expression, legend)


def test_alerts_fire_for_what_happened_and_when_the_last_prefiller_leaves(site):
    names = "RequestsFailing", "RequestsRefused", "HandOffsFailing", "TransfersFailing"
    provoked = {f"Kvconn{name}" for name in names}
    until(lambda: site.firing() >= provoked and "KvconnNoHealthyPrefiller" not in site.firing(), 30)
    site.move("leave", site.pair.prefiller)
    try:
        until(lambda: "KvconnNoHealthyPrefiller" in site.firing(), 60)
        assert "KvconnNoHealthyDecoder" not in site.firing()
    finally:
        site.move("join", site.pair.prefiller)
        site.proxy.wait_healthy(1, 1)
        site.wait_for_scrapes()


@pytest.mark.parametrize(
    ("name", "role"), [("kvconn-prefiller", "kv_producer"), ("kvconn-decoder", "kv_consumer")]
)
def test_vllm_parses_an_engines_command(name, role, monkeypatch):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # vLLM builds its parser only if it has found a device.
    monkeypatch.setattr("vllm.platforms.current_platform.device_type", "cpu")
    pod = Pod.of(name)
    parser = FlexibleArgumentParser()
    serve = ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    assert pod.command[0] == "vllm"
    args = parser.parse_args(pod.command[1:])
    serve.validate(args)

    assert (args.host, args.port) == (POD_IP, pod.port)
    assert 0 < args.shutdown_timeout <= pod.grace_seconds - EXIT_SECONDS
    transfer = args.kv_transfer_config
    assert (transfer.kv_connector, transfer.kv_role) == ("kvconn", role)
    assert Options.parse(transfer.kv_connector_extra_config).host == POD_IP

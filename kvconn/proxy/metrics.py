"""The proxy's own metrics. No label takes its value from a client."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvconn.proxy.fleet import Fleet

PREFIX = "kvconn_proxy_"
BUCKETS = [round(step * 10**power, 3) for power in range(-3, 3) for step in (1, 2.5, 5)]


def outcome(status: int) -> str:
    return "ok" if status < 300 else "rejected" if 400 <= status < 500 else "error"


class Record:
    """What became of one request."""

    def __init__(self, request_id: str) -> None:
        self.id, self.began = request_id, time.monotonic()
        self.route, self.outcome = "none", "hung_up"
        self.first_byte: float | None = None

    def answered(self) -> None:
        self.first_byte = time.monotonic() - self.began


class Metrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, text, labels, registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"{PREFIX}{name}_seconds", text, buckets=BUCKETS, registry=registry)

        self.in_flight = Gauge(f"{PREFIX}in_flight", "Requests under way", registry=registry)
        self.failures = counter("engine_failures", "Calls that an engine failed", "role", "cause")
        self.prefill_seconds = seconds("prefill", "The prefiller's leg")
        self._requests = counter("requests", "Completions that have ended", "route", "outcome")
        self._first_byte = seconds("first_event", "From a request to its stream's first event")
        self._whole = seconds("request", "From a request to the end of its answer")

    def ended(self, record: Record) -> None:
        self._requests.labels(record.route, record.outcome).inc()
        if record.first_byte is not None:
            self._first_byte.observe(record.first_byte)
        if record.outcome == "ok":
            self._whole.observe(time.monotonic() - record.began)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = "role", "url"
        healthy = GaugeMetricFamily(f"{PREFIX}engine_healthy", "1 if it is well", labels=labels)
        calls = GaugeMetricFamily(f"{PREFIX}engine_calls", "Calls under way", labels=labels)
        for engine in self._fleet.engines:
            healthy.add_metric((engine.role, engine.url), engine.healthy)
            calls.add_metric((engine.role, engine.url), len(engine.calls))
        yield from (healthy, calls)

    def text(self) -> bytes:
        return generate_latest(self._registry)

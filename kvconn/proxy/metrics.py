"""The proxy's own Prometheus metrics.

No label takes its value from a client, so no client can make the number of series grow.
"""

import enum
import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvconn.proxy import ProxySettings
from kvconn.proxy.balancer import Balancer
from kvconn.proxy.record import RequestOutcome, RequestRecord

PREFIX = "kvconn_proxy_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The histograms' bounds run from 1 ms to 500 s.
BUCKETS = [round(step * 10**power, 3) for power in range(-3, 3) for step in (1, 2.5, 5)]


class UpstreamFailure(enum.StrEnum):
    """The label `cause`: how an upstream failed a call."""

    LOST = "lost"  # The connection failed, or the engine aborted the request.
    FROZEN = "frozen"  # The engine became silent, and the proxy gave up the call.
    ERROR = "error"  # The engine answered with an error of its own.


class ProxyMetrics(Collector):
    """All of the proxy's metrics, in a registry of their own. The event loop owns them."""

    def __init__(self, balancer: Balancer, settings: ProxySettings) -> None:
        self._balancer = balancer
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.in_flight = Gauge(f"{PREFIX}in_flight", "Requests under way", registry=self._registry)
        self._failures = self._counter(
            "engine_failures", "Calls that an engine failed", labels=("role", "cause")
        )
        self.prefill_seconds = self._histogram(
            "prefill_seconds", "From a call to a prefiller to its reply"
        )
        self._requests = self._counter(
            "requests", "Completions that have ended", labels=("route", "outcome")
        )
        self._hand_offs = self._counter(
            "hand_offs", "Completions that have ended, by their way to a decoder", labels=("way",)
        )
        self._first_event_seconds = self._histogram(
            "first_event_seconds", "From a request to its stream's first event"
        )
        self._request_seconds = self._histogram(
            "request_seconds", "From a request to the end of its answer"
        )

    def count_failure(self, role: str, cause: UpstreamFailure) -> None:
        self._failures.labels(role, cause).inc()

    def count_request(self, record: RequestRecord) -> None:
        """Count a request that has just ended."""
        self._requests.labels(record.route, record.outcome).inc()
        if record.hand_off:
            self._hand_offs.labels(record.hand_off).inc()
        if record.first_event_seconds is not None:
            self._first_event_seconds.observe(record.first_event_seconds)
        if record.outcome is RequestOutcome.OK:
            self._request_seconds.observe(time.monotonic() - record.began)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Read the upstreams' gauges at each scrape, so that one that is gone leaves no series."""
        labels = ("role", "url")
        healthy = GaugeMetricFamily(f"{PREFIX}engine_healthy", "1 if it is well", labels=labels)
        calls = GaugeMetricFamily(f"{PREFIX}engine_calls", "Calls under way", labels=labels)
        for upstream in self._balancer.upstreams:
            values = (upstream.role, upstream.url)
            healthy.add_metric(values, upstream.healthy)
            calls.add_metric(values, len(upstream.calls))
        yield healthy
        yield calls

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, text: str, labels: Sequence[str]) -> Counter:
        return Counter(PREFIX + name, text, labels, registry=self._registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(PREFIX + name, text, buckets=BUCKETS, registry=self._registry)

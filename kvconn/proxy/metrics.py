"""The proxy's own Prometheus metrics.

No label takes its value from a client, so no client can make the number of series grow.
"""

import contextlib
import enum
import itertools
import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvconn.net.registration import ROLES
from kvconn.proxy import ProxySettings
from kvconn.proxy.balancer import Balancer
from kvconn.proxy.record import RequestOutcome, RequestRecord
from kvconn.proxy.upstream import EngineState

PREFIX = "kvconn_proxy_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The histograms' bounds run from 1 ms to 500 s.
BUCKETS = [round(step * 10**power, 3) for power in range(-3, 3) for step in (1, 2.5, 5)]


class UpstreamFailure(enum.StrEnum):
    """The label `cause`: how an upstream failed a call."""

    LOST = "lost"  # The connection failed, or the engine aborted the request.
    FROZEN = "frozen"  # The engine became silent, and the proxy gave up the call.
    ERROR = "error"  # The engine answered with an error of its own.


class Limit(enum.StrEnum):
    """The label `cause`: the limit for which the proxy turned a client away."""

    REQUESTS = "requests"
    BODIES = "bodies"
    CONNECTIONS = "connections"


class ProxyMetrics(Collector):
    """All of the proxy's metrics, in a registry of their own. The event loop owns them."""

    def __init__(self, balancer: Balancer, settings: ProxySettings) -> None:
        self._balancer = balancer
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._in_flight = self._gauge("in_flight", "Requests under way")
        self._gauge("max_requests", "The most requests at once").set(settings.max_requests)
        self.body_bytes = self._gauge("body_bytes", "The size of the bodies under way")
        self._refusals = self._counter("refused", "Clients turned away", labels=("cause",))
        for cause in Limit:  # Prometheus sees no increase in a series that begins at 1.
            self._refusals.labels(cause)
        self._passed = self._counter(
            "passed_requests", "Requests that were only passed on", labels=("outcome",)
        )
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

    def count_refusal(self, cause: Limit) -> None:
        self._refusals.labels(cause).inc()

    @contextlib.contextmanager
    def counting(self, record: RequestRecord, is_generation: bool) -> Iterator[None]:
        """Count a client's request as under way for the body of the `with`, and then as ended."""
        self._in_flight.inc()
        try:
            yield
        finally:
            self._in_flight.dec()
            if is_generation:
                self._count_generation(record)
            else:
                self._passed.labels(record.outcome).inc()

    def _count_generation(self, record: RequestRecord) -> None:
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
        yield self._count_engines()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _count_engines(self) -> GaugeMetricFamily:
        """Give each role and state a series, so that an alert can see the last engine go."""
        counts = dict.fromkeys(itertools.product(ROLES, EngineState), 0)
        for upstream, joined_by in self._balancer.memberships():
            if joined_by:
                counts[upstream.role, upstream.state] += 1
        gauge = GaugeMetricFamily(f"{PREFIX}engines", "Engines", labels=("role", "state"))
        for labels, count in counts.items():
            gauge.add_metric(labels, count)
        return gauge

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(PREFIX + name, text, registry=self._registry)

    def _counter(self, name: str, text: str, labels: Sequence[str]) -> Counter:
        return Counter(PREFIX + name, text, labels, registry=self._registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(PREFIX + name, text, buckets=BUCKETS, registry=self._registry)

"""kvconn's series in vLLM's /metrics and in its periodic log line.

The scheduler and the workers record observations as plain data. vLLM takes them after each step
and sends them to its front end, where `Stats` makes the log line and `PrometheusMetrics` the rest.
"""

import logging
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvconn.engines.vllm import compat
from kvconn.errors import Failure
from kvconn.loads import Result
from kvconn.store.tiers import Series

log = logging.getLogger(__name__)

# The values observed in each series. A series is written as its metric's name and then the values
# of its labels, with spaces between, such as "bytes load tcp".
Observations = dict[str, list[float]]


class _Metric(NamedTuple):
    kind: type
    labels: tuple[str, ...]
    documentation: str


METRICS = {
    "bytes": _Metric(Counter, ("operation", "backend"), "KV bytes loaded or saved, over all ranks"),
    "streamed_bytes": _Metric(Counter, (), "KV bytes loaded while their prefill still ran"),
    "seconds": _Metric(Histogram, ("operation", "backend"), "How long a rank's load or save took"),
    "wait_seconds": _Metric(
        Histogram, ("source",), "From a request's arrival to the start of its load"
    ),
    "hits": _Metric(Counter, ("source",), "Loads begun, from a peer or from the store"),
    "hit_tokens": _Metric(Counter, ("source",), "The tokens of those loads"),
    "first_tokens": _Metric(Counter, (), "Requests whose first token was their prefiller's"),
    "first_tokens_skipped": _Metric(
        Counter, ("reason",), "Hand-offs whose decoder sampled the first token itself"
    ),
    "lookups": _Metric(Counter, (), "Prompts looked up in the store"),
    "failures": _Metric(Counter, ("stage", "cause"), "Tickets that missed, and work that failed"),
    "leases": _Metric(Gauge, (), "Prompts held for a decoder"),
    "leases_expired": _Metric(Counter, (), "Leases that no decoder released"),
    "tier_up": _Metric(Gauge, ("tier",), "Whether lookups can use a tier of the store"),
    "tier_bytes": _Metric(
        Counter, ("tier", "operation"), "Bytes loaded from a tier, or saved or copied to it"
    ),
    "tier_failures": _Metric(Counter, ("tier", "cause"), "Work that failed in a tier"),
    "tier_dropped_copies": _Metric(Counter, ("tier",), "Entries that were not copied to a tier"),
    "tier_skips": _Metric(Counter, ("tier",), "Lookups that passed over a tier, as it is slow"),
}

# The histograms' bounds in seconds: 1, 2.5 and 5 in each decade from 0.1 ms, and then two more.
BUCKETS = [float(f"{digits}e{power}") for power in range(-4, 1) for digits in (1, 2.5, 5)]
BUCKETS += [10, 30]


# Recording, in the scheduler's and the workers' processes.

_observations: Observations = {}  # Since vLLM last took them.


def observe(series: str, value: float = 1) -> None:
    _observations.setdefault(series, []).append(value)


def record_failure(stage: str, failure: Failure) -> None:
    observe(f"failures {stage} {failure.cause}")


def record_miss(request_id: str, failure: Failure) -> None:
    """Log and count a request that was to be handed off, and is computed here instead."""
    log.warning("kvconn: computing request %r here: %s", request_id, failure.message)
    record_failure("miss", failure)


def record_result(operation: str, result: Result) -> None:
    """Count a rank's "load" or "save"."""
    failure = result.failure
    if failure:
        record_failure(operation, failure)
    else:
        observe(f"bytes {operation} {result.backend}", result.nbytes)
        observe(f"seconds {operation} {result.backend}", result.seconds)
        if result.streamed_bytes:
            observe("streamed_bytes", result.streamed_bytes)


def record_tier_counts(counts: Mapping[Series, int]) -> None:
    for series, amount in counts.items():
        observe(f"tier_{series.name} {series.tier} {series.label}".rstrip(), amount)


def take_observations() -> Observations:
    return {series: _observations.pop(series) for series in list(_observations)}


# Reporting, in vLLM's front end.


class Stats(KVConnectorStats):
    """Holds observations, which vLLM adds up over ranks and over a logging interval."""

    data: Observations

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        for series, values in other.data.items():
            self.data.setdefault(series, []).extend(values)
        return self

    def reduce(self) -> dict[str, float]:
        """Return the figures of vLLM's periodic log line."""
        figures: dict[str, float] = {}
        for series, values in sorted(self.data.items()):
            name, _, labels = series.partition(" ")
            if name == "bytes":
                figures[f"{labels} MB"] = round(sum(values) / 1e6, 2)
            elif name == "seconds":
                figures[f"{labels} median ms"] = round(statistics.median(values) * 1e3, 2)
                figures[f"{labels} max ms"] = round(max(values) * 1e3, 2)
            elif METRICS[name].kind is Gauge:
                figures[series] = values[-1]
            elif name not in ("wait_seconds", "tier_bytes"):
                figures[series] = sum(values)
        return figures


class PrometheusMetrics(KVConnectorPromMetrics):
    """Holds a Prometheus metric for each of `METRICS`. vLLM's front end owns it."""

    def __init__(
        self,
        config: compat.VllmConfig,
        metric_types: Mapping[type, type],
        engine_labels: list[str],
        engine_label_values: Mapping[int, list[object]],
    ) -> None:
        super().__init__(config, metric_types, engine_labels, engine_label_values)
        extra_arguments: dict[type, dict[str, object]] = {
            Counter: {},
            Histogram: {"buckets": BUCKETS},
            Gauge: {"multiprocess_mode": "mostrecent"},
        }
        self._metrics = {}
        for name, metric in METRICS.items():
            metric_class = metric_types[metric.kind]  # Under Ray, vLLM has its own classes.
            self._metrics[name] = metric_class(
                name=f"vllm:kvconn_{name}",
                documentation=metric.documentation,
                labelnames=[*engine_labels, *metric.labels],
                **extra_arguments[metric.kind],
            )
            if not metric.labels:  # All of its series are known, so they can start at zero.
                for values in engine_label_values.values():
                    self._metrics[name].labels(*values)

    def observe(self, transfer_stats_data: Observations, engine_idx: int = 0) -> None:
        engine_labels = self.per_engine_labelvalues[engine_idx]
        for series, values in transfer_stats_data.items():
            name, *labels = series.split()
            metric = self._metrics[name].labels(*engine_labels, *labels)
            kind = METRICS[name].kind
            if kind is Counter:
                metric.inc(sum(values))
            elif kind is Gauge:
                metric.set(values[-1])
            else:
                for value in values:
                    metric.observe(value)

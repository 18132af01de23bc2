"""kvconn in vLLM's /metrics and in its periodic log line."""

import statistics
from collections import defaultdict
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

BUCKETS = [float(f"{m}e{e}") for e in range(-4, 1) for m in (1, 2.5, 5)] + [10, 30]
METRICS = {
    "bytes": (Counter, ("operation", "backend"), "KV bytes loaded or saved, over all ranks"),
    "seconds": (Histogram, ("operation", "backend"), "How long a rank's load or save took"),
    "wait_seconds": (Histogram, ("source",), "From a request's arrival to the start of its load"),
    "hits": (Counter, ("source",), "Loads begun, from a peer or from the store"),
    "hit_tokens": (Counter, ("source",), "The tokens of those loads"),
    "lookups": (Counter, (), "Prompts looked up in the store"),
    "failures": (Counter, ("stage", "cause"), "Tickets that missed, and work that failed"),
    "leases": (Gauge, (), "Prompts held for a decoder"),
    "leases_expired": (Counter, (), "Leases that no decoder released"),
}


class Stats(KVConnectorStats):
    def reset(self) -> None:
        self.data: dict[str, list[float]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        for series, values in other.data.items():
            self.data.setdefault(series, []).extend(values)
        return self

    def reduce(self) -> dict[str, float]:
        line: dict[str, float] = defaultdict(int)
        for series, values in sorted(self.data.items()):
            name, *labels = series.split()
            what = " ".join(labels)
            if name == "bytes":
                line[f"{what} MB"] = round(sum(values) / 1e6, 2)
            elif name == "seconds":
                line[f"{what} median ms"] = round(statistics.median(values) * 1e3, 2)
                line[f"{what} max ms"] = round(max(values) * 1e3, 2)
            elif name == "leases":
                line[name] = values[-1]
            elif name != "wait_seconds":
                line[series] = sum(values)
        return dict(line)


class Prometheus(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labels: list[str], engines: Any) -> None:
        super().__init__(config, types, labels, engines)
        self._metrics = {}
        for name, (kind, own, text) in METRICS.items():
            extra: dict[type, dict[str, Any]] = {
                Histogram: {"buckets": BUCKETS},
                Gauge: {"multiprocess_mode": "mostrecent"},
            }
            self._metrics[name] = types[kind](
                name=f"vllm:kvconn_{name}",
                documentation=text,
                labelnames=[*labels, *own],
                **extra.get(kind, {}),
            )
            for engine in engines.values() if not own else ():
                self._metrics[name].labels(*engine)

    def observe(self, transfer_stats_data: dict[str, list[float]], engine_idx: int = 0) -> None:
        for series, values in transfer_stats_data.items():
            name, *labels = series.split()
            metric = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], *labels)
            if METRICS[name][0] is Counter:
                metric.inc(sum(values))
            elif METRICS[name][0] is Gauge:
                metric.set(values[-1])
            else:
                for value in values:
                    metric.observe(value)

# Alerts for one fleet, scraped as in prometheus.yml. docs/operations.md says what to do about each.
groups:
  - name: kvconn-clients
    rules:
      - alert: KvconnNoProxy
        # A proxy that has left DNS has no series `up`, so the sum may be empty.
        expr: (sum(up{job="kvconn-proxy"}) or vector(0)) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No proxy answers Prometheus.

      - alert: KvconnNoHealthyDecoder
        expr: kvconn_proxy_engines{role="decode", state="healthy"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The proxy {{ $labels.instance }} has no healthy decoder.

      - alert: KvconnRequestsFailing
        expr: >-
          sum(rate(kvconn_proxy_requests_total{outcome=~"error|broken|no_decoder"}[2m]))
          / sum(rate(kvconn_proxy_requests_total[2m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: KvconnRequestsRefused
        expr: sum by (cause) (rate(kvconn_proxy_refused_total[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The proxies turn clients away at their limit on {{ $labels.cause }}.

  - name: kvconn-hand-offs
    rules:
      - alert: KvconnNoHealthyPrefiller
        # This series stays at 0 when the last prefiller has left, while `engine_healthy` vanishes.
        expr: kvconn_proxy_engines{role="prefill", state="healthy"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The proxy {{ $labels.instance }} has no healthy prefiller.

      - alert: KvconnHandOffsFailing
        expr: >-
          sum(rate(kvconn_proxy_hand_offs_total{way="failed"}[5m]))
          / sum(rate(kvconn_proxy_hand_offs_total{way!="skipped"}[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Decoders go without a prefiller in {{ $value | humanizePercentage }} of hand-offs.

      - alert: KvconnTransfersFailing
        expr: sum by (url, stage, cause) (rate(vllm:kvconn_failures_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.url }} keeps failing at {{ $labels.stage }}: {{ $labels.cause }}."

      - alert: KvconnLeasesExpiring
        expr: sum by (url) (rate(vllm:kvconn_leases_expired_total[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.url }} keeps holding prompts that no decoder loads."

  - name: kvconn-engines
    rules:
      - alert: KvconnEngineUnhealthy
        expr: min by (role, url) (kvconn_proxy_engine_healthy) == 0
        for: 10m # Longer than an engine drains.
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.role }} engine {{ $labels.url }} is not healthy.

      - alert: KvconnRequestsQueueing
        expr: >-
          sum by (role) (rate(vllm:request_queue_time_seconds_sum[5m]))
          / sum by (role) (rate(vllm:request_queue_time_seconds_count[5m])) > 2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Requests wait {{ $value | humanizeDuration }} in the {{ $labels.role }} engines.

      - alert: KvconnCacheFull
        # An overloaded engine misses some scrapes, and without the range each would end the alert.
        expr: avg by (role) (avg_over_time(vllm:kv_cache_usage_perc[2m])) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.role }} engines' caches are {{ $value | humanizePercentage }} full.

      - alert: KvconnEngineNotScraped
        expr: max by (role, url) (max_over_time(kvconn_proxy_engine_scraped[2m])) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The proxy gets no metrics from {{ $labels.url }}.

      - alert: KvconnNoEngineMetrics
        expr: (sum(up{job="kvconn-engines"}) or vector(0)) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Prometheus gets no engine's metrics, so the alerts on those cannot fire.

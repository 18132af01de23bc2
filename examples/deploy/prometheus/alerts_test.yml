# promtool test rules alerts_test.yml
#
# A series has one value for each interval, and "1x9" is ten values of 1. Where a check has no
# `exp_alerts`, the alert must not fire.
rule_files:
  - alerts.yml

tests:
  - name: The last target vanishes
    interval: 1m
    input_series:
      - series: up{job="kvconn-proxy", instance="a"}
        values: 0x9 stale
      - series: up{job="kvconn-proxy", instance="b"}
        values: 1x9 stale
      - series: up{job="kvconn-engines"}
        values: 1x9 0x9
    alert_rule_test:
      - { alertname: KvconnNoProxy, eval_time: 9m }
      - alertname: KvconnNoProxy
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No proxy answers Prometheus. }
      - { alertname: KvconnNoEngineMetrics, eval_time: 14m }
      - alertname: KvconnNoEngineMetrics
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Prometheus gets no engine's metrics, so the alerts on those cannot fire.

  - name: The last prefiller leaves, and later the last decoder
    interval: 1m
    input_series:
      - series: kvconn_proxy_engines{instance="a", role="prefill", state="healthy"}
        values: 1x4 0x15
      - series: kvconn_proxy_engines{instance="a", role="decode", state="healthy"}
        values: 1x9 0x10
      - series: kvconn_proxy_engines{instance="a", role="decode", state="down"}
        values: 0x20
    alert_rule_test:
      - { alertname: KvconnNoHealthyPrefiller, eval_time: 6m }
      - alertname: KvconnNoHealthyPrefiller
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, role: prefill, state: healthy }
            exp_annotations: { summary: The proxy a has no healthy prefiller. }
      - { alertname: KvconnNoHealthyDecoder, eval_time: 10m }
      - alertname: KvconnNoHealthyDecoder
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, role: decode, state: healthy }
            exp_annotations: { summary: The proxy a has no healthy decoder. }

  - name: Clients' own mistakes are no failures, but broken streams are
    interval: 1m
    input_series:
      - series: kvconn_proxy_requests_total{outcome="ok"}
        values: 0+60x30
      - series: kvconn_proxy_requests_total{outcome="rejected"}
        values: 0+30x30
      - series: kvconn_proxy_requests_total{outcome="broken"}
        values: 0x14 0+10x15
    alert_rule_test:
      - { alertname: KvconnRequestsFailing, eval_time: 15m }
      - alertname: KvconnRequestsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: 10% of requests fail. }

  - name: Failures that lasted for three minutes do not fire after they have ended
    interval: 1m
    input_series:
      - series: kvconn_proxy_requests_total{outcome="ok"}
        values: 0+60x15
      - series: kvconn_proxy_requests_total{outcome="broken"}
        values: 0x5 60 120 180x7
    alert_rule_test:
      - { alertname: KvconnRequestsFailing, eval_time: 11m }

  - name: Refusals that go on fire, and one burst does not
    interval: 1m
    input_series:
      - series: kvconn_proxy_refused_total{cause="requests"}
        values: 0+5x10
      - series: kvconn_proxy_refused_total{cause="bodies"}
        values: 0 900x9
    alert_rule_test:
      - alertname: KvconnRequestsRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, cause: requests }
            exp_annotations: { summary: The proxies turn clients away at their limit on requests. }

  - name: Skipped hand-offs do not hide failed ones
    interval: 1m
    input_series:
      - series: kvconn_proxy_hand_offs_total{way="skipped"}
        values: 0+1000x30
      - series: kvconn_proxy_hand_offs_total{way="at-once"}
        values: 0+40x30
      - series: kvconn_proxy_hand_offs_total{way="failed"}
        values: 0x9 0+10x20
    alert_rule_test:
      - { alertname: KvconnHandOffsFailing, eval_time: 15m }
      - alertname: KvconnHandOffsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Decoders go without a prefiller in 20% of hand-offs. }

  - name: Loads that keep failing fire, and those of one lost prefiller do not
    interval: 1m
    input_series:
      - series: vllm:kvconn_failures_total{url="d", stage="load", cause="timeout"}
        values: 0+1x20
      - series: vllm:kvconn_failures_total{url="d", stage="load", cause="connection"}
        values: 0 50x19
      - series: vllm:kvconn_leases_expired_total{url="p"}
        values: 0+1x20
      - series: vllm:kvconn_leases_expired_total{url="q"}
        values: 0 50x19
    alert_rule_test:
      - alertname: KvconnTransfersFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, url: d, stage: load, cause: timeout }
            exp_annotations: { summary: "d keeps failing at load: timeout." }
      - alertname: KvconnLeasesExpiring
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, url: p }
            exp_annotations: { summary: p keeps holding prompts that no decoder loads. }

  - name: An engine that stays down fires, and one that drains does not
    interval: 1m
    input_series:
      - series: kvconn_proxy_engine_healthy{instance="a", role="decode", url="d"}
        values: 0x10
      - series: kvconn_proxy_engine_healthy{instance="b", role="decode", url="d"}
        values: 1x10
      - series: kvconn_proxy_engine_healthy{instance="a", role="decode", url="e"}
        values: 1x4 0x5
      - series: kvconn_proxy_engine_scraped{url="d"}
        values: 0x10
      - series: kvconn_proxy_engine_scraped{url="e"}
        values: 1x10
    alert_rule_test:
      - alertname: KvconnEngineUnhealthy
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, role: decode, url: d }
            exp_annotations: { summary: The decode engine d is not healthy. }
      - alertname: KvconnEngineNotScraped
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, url: d }
            exp_annotations: { summary: The proxy gets no metrics from d. }

  - name: Only the role that is short of engines fires
    interval: 1m
    input_series:
      - series: vllm:request_queue_time_seconds_sum{role="prefill"}
        values: 0+300x15
      - series: vllm:request_queue_time_seconds_count{role="prefill"}
        values: 0+100x15
      - series: vllm:request_queue_time_seconds_sum{role="decode"}
        values: 0+10x15
      - series: vllm:request_queue_time_seconds_count{role="decode"}
        values: 0+100x15
      - series: vllm:kv_cache_usage_perc{role="decode"}
        values: 0.95x15
      - series: vllm:kv_cache_usage_perc{role="prefill"}
        values: 0.5x15
    alert_rule_test:
      - alertname: KvconnRequestsQueueing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, role: prefill }
            exp_annotations: { summary: Requests wait 3s in the prefill engines. }
      - alertname: KvconnCacheFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, role: decode }
            exp_annotations: { summary: The decode engines' caches are 95% full. }

  - name: An overloaded engine that misses a scrape does not restart the wait
    interval: 1m
    input_series:
      - series: vllm:kv_cache_usage_perc{role="decode"}
        values: 0.95x5 stale 0.95x5
    alert_rule_test:
      - alertname: KvconnCacheFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, role: decode }
            exp_annotations: { summary: The decode engines' caches are 95% full. }

  - name: A scrape that fails, or goes to another proxy, does not restart the wait
    interval: 1m
    input_series:
      - series: kvconn_proxy_engine_scraped{instance="a", url="d"}
        values: 0x5 stale
      - series: kvconn_proxy_engine_scraped{instance="b", url="d"}
        values: _x7 0x5
    alert_rule_test:
      - alertname: KvconnEngineNotScraped
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, url: d }
            exp_annotations: { summary: The proxy gets no metrics from d. }

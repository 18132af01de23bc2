# For a Prometheus inside the cluster of ../kubernetes. Elsewhere, give the first job a static
# target for each proxy, and the second job one proxy or their load balancer.
global:
  scrape_interval: 15s
  scrape_timeout: 10s # The proxy gathers the engines' metrics for 8 s at most.
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Each proxy counts only its own requests, so all of them are scraped.
  - job_name: kvconn-proxy
    dns_sd_configs:
      - names: [kvconn-proxies.kvconn.svc.cluster.local]
        type: A # AAAA in an IPv6 cluster.
        port: 8000

  # Every proxy gives every engine's metrics, so a second target would count them twice. The
  # scrape goes to any one of this name's addresses. The clients' Service would not do, since it has
  # no pods while no decoder is healthy.
  - job_name: kvconn-engines
    metrics_path: /metrics/engines
    static_configs:
      - targets: [kvconn-proxies.kvconn.svc.cluster.local:8000]

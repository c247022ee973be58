global:
  scrape_interval: 5s
  evaluation_interval: 10s

rule_files:
  - recording_rules.yml
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: training
    honor_labels: true
    static_configs:
      - targets: [collector:8889]
  # The alerts look for this name.
  - job_name: otel-collector
    static_configs:
      - targets: [collector:8888]

apiVersion: 1
providers:
  - name: otel-train
    folder: Training
    type: file
    options:
      path: /etc/grafana/dashboards

# For the contrib distribution. OTLP comes in; Prometheus scrapes the metrics; traces and events go to OTLP_BACKEND.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:GRPC_PORT:-4317}
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:HTTP_PORT:-4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:MEMORY_LIMIT_MIB:-1024}

exporters:
  prometheus:
    endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:SCRAPE_PORT:-8889}
    # The rules tell by these which gauges were in a rank's latest export, and which it has withdrawn.
    send_timestamps: true
    metric_expiration: 5m
    without_scope_info: true
  otlp_http:
    endpoint: ${env:OTLP_BACKEND:-http://jaeger:4318}
    retry_on_failure:
      max_interval: 10s
      max_elapsed_time: 0 # for as long as the queue has room
    sending_queue:
      storage: file_storage
      queue_size: 10000
      batch: {}

extensions:
  file_storage:
    directory: ${env:QUEUE_FOLDER:-/var/lib/otelcol}
    create_directory: true

service:
  extensions: [file_storage]
  pipelines:
    metrics: { receivers: [otlp], processors: [memory_limiter], exporters: [prometheus] }
    traces: { receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http] }
    logs: { receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http] }
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:LISTEN_HOST:-127.0.0.1}
                port: ${env:OWN_METRICS_PORT:-8888}

# Traces are kept in memory, and are gone after a restart.
receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:JAEGER_OTLP_PORT:-4318}

exporters:
  jaeger_storage_exporter:
    trace_storage: memory
  # Jaeger stores no events, so they go to its log.
  debug:
    verbosity: normal

extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: 10000
  jaeger_query:
    storage:
      traces: memory
    http:
      endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:JAEGER_PORT:-16686}
    grpc:
      endpoint: 127.0.0.1:${env:JAEGER_GRPC_PORT:-16685}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces: { receivers: [otlp], exporters: [jaeger_storage_exporter] }
    logs: { receivers: [otlp], exporters: [debug] }
  telemetry:
    metrics:
      level: none

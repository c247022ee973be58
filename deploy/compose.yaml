# docker compose up -d
# LISTEN_HOST is the address on which this machine takes OTLP. The other ports stay on loopback.
name: otel-train

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/otelcol/config.yaml]
    user: "0" # a new volume belongs to root
    cap_drop: [ALL]
    environment:
      LISTEN_HOST: 0.0.0.0 # inside the container
      MEMORY_LIMIT_MIB: ${MEMORY_LIMIT_MIB:-1024}
      OTLP_BACKEND: ${OTLP_BACKEND:-http://jaeger:4318}
    volumes: ["./collector/config.yaml:/etc/otelcol/config.yaml:ro", "collector:/var/lib/otelcol"]
    ports:
      - ${LISTEN_HOST:-127.0.0.1}:${GRPC_PORT:-4317}:4317
      - ${LISTEN_HOST:-127.0.0.1}:${HTTP_PORT:-4318}:4318
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=${RETENTION:-400d} # the default of 15 days is shorter than a run, or an account
      - --storage.tsdb.retention.size=${RETENTION_SIZE:-50GB}
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    volumes: ["./prometheus/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro"]
    ports: ["127.0.0.1:9093:9093"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
    volumes: ["./grafana/provisioning:/etc/grafana/provisioning:ro", "./grafana/dashboards:/etc/grafana/dashboards:ro"]
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config=/etc/jaeger/config.yaml]
    environment:
      LISTEN_HOST: 0.0.0.0
    volumes: ["./jaeger/config.yaml:/etc/jaeger/config.yaml:ro"]
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

volumes:
  collector:
  prometheus:

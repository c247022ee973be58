module otel-train/check-dashboards

go 1.26.8

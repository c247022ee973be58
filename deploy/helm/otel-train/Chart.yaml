apiVersion: v2
name: otel-train
description: A Collector, with alerts and dashboards for model training. It needs the Prometheus Operator.
version: 0.1.0

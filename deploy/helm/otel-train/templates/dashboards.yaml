{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-{{ base $path | trimSuffix ".json" }}
  labels: {{- merge (include "otel-train.labels" $ | fromYaml) $.Values.dashboardLabels | toYaml | nindent 4 }}
data:
  otel-train-{{ base $path }}: {{ $.Files.Get $path | quote }}
{{- end }}

{{- define "otel-train.labels" -}}
app.kubernetes.io/name: otel-train
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "otel-train.config" -}}
{{- $config := .Files.Get "files/collector.yaml" | fromYaml }}
{{- if not .Values.backend }}
{{- $_ := set $config "exporters" (dict "prometheus" $config.exporters.prometheus "nop" dict "debug" (dict "verbosity" "normal")) }}
{{- $_ = set $config.service.pipelines.traces "exporters" (list "nop") }}
{{- $_ = set $config.service.pipelines.logs "exporters" (list "debug") }}
{{- end }}
{{- toYaml $config }}
{{- end }}

apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-collector
  labels: {{- include "otel-train.labels" . | nindent 4 }}
data:
  config.yaml: {{ include "otel-train.config" . | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-collector
  labels: {{- include "otel-train.labels" . | nindent 4 }}
spec:
  # Two Collectors that both showed a rank would count it twice.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "otel-train.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "otel-train.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "otel-train.config" . | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      # The image's user, who must be able to write the queue.
      securityContext:
        { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: collector
          image: {{ .Values.image | quote }}
          args: [--config=/etc/otelcol/config.yaml]
          env:
            - { name: LISTEN_HOST, value: 0.0.0.0 }
            - { name: MEMORY_LIMIT_MIB, value: {{ int .Values.memoryLimitMib | quote }} }
            - { name: OTLP_BACKEND, value: {{ .Values.backend | quote }} }
          ports:
            - { name: otlp-grpc, containerPort: 4317 }
            - { name: otlp-http, containerPort: 4318 }
            - { name: own-metrics, containerPort: 8888 }
            - { name: metrics, containerPort: 8889 }
          readinessProbe:
            tcpSocket: { port: otlp-grpc }
          resources:
            requests: { cpu: 200m, memory: 256Mi }
            limits: { memory: {{ div (mul (int .Values.memoryLimitMib) 5) 4 }}Mi }
          securityContext:
            { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: config, mountPath: /etc/otelcol }
            - { name: queue, mountPath: /var/lib/otelcol }
      volumes:
        - name: config
          configMap: { name: {{ .Release.Name }}-collector }
        - name: queue
          {{- with .Values.queueClaim }}
          persistentVolumeClaim: { claimName: {{ quote . }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-collector
  labels: {{- include "otel-train.labels" . | nindent 4 }}
spec:
  selector: {{- include "otel-train.labels" . | nindent 4 }}
  ports:
    - { name: otlp-grpc, port: 4317 }
    - { name: otlp-http, port: 4318 }
    - { name: own-metrics, port: 8888 }
    - { name: metrics, port: 8889 }

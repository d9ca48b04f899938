{{- $labels := merge (include "tailwise.labels" . | fromYaml) .Values.monitoring.labels }}
{{- $hasTls := (include "tailwise.config" . | fromToml).admin.tls }}
{{- if and .Values.monitoring.tlsConfig (not (and $hasTls .Values.monitoring.podMonitor)) }}
{{- fail "monitoring.tlsConfig needs monitoring.podMonitor, and admin.tls in config" }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tailwise.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tailwise.gatewayLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      authorization:
        credentials: {name: {{ include "tailwise.secretName" . }}, key: admin-token}
      {{- if $hasTls }}
      scheme: https
      tlsConfig: {{- toYaml .Values.monitoring.tlsConfig | nindent 8 }}
      {{- end }}
{{- end }}
{{- with .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tailwise.name" $ }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- nindent 2 . }}
{{- end }}

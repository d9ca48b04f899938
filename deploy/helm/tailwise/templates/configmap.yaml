apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tailwise.name" . }}
  labels: {{- include "tailwise.labels" . | nindent 4 }}
data:
  tailwise.toml: {{- include "tailwise.config" . | toYaml | nindent 4 }}

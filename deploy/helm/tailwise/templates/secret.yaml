{{- if .Values.existingSecret }}
{{- if .Values.secrets }}{{ fail "set secrets or existingSecret, not both" }}{{ end }}
{{- else }}
{{- $redisKey := get (dict "bundled" "redis-password" "external" "redis-url") .Values.redis.source }}
{{- range compact (list "admin-token" $redisKey) }}
{{- if not (get $.Values.secrets .) }}{{ fail (printf "set secrets.%s, or existingSecret" .) }}{{ end }}
{{- end }}
{{- if and (eq .Values.redis.source "bundled") (regexMatch "[^A-Za-z0-9._~-]" (get .Values.secrets $redisKey)) }}
{{- fail "secrets.redis-password goes in a URL: use only letters, digits and ._~-" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tailwise.name" . }}
  labels: {{- include "tailwise.labels" . | nindent 4 }}
data:
  {{- range $key, $value := .Values.secrets }}
  {{ quote $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}

{{/* It contains "tailwise" for the alerts, and leaves room for a StatefulSet's suffixes. */}}
{{- define "tailwise.name" -}}
{{- $name := contains "tailwise" .Release.Name | ternary .Release.Name (print .Release.Name "-tailwise") -}}
{{- if gt (len $name) 52 }}{{ fail (printf "the name %s is over 52 characters: shorten the release's name" $name) }}{{ end -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" $name) -}}
  {{- fail (printf "a Service cannot be named %s: start the release's name with a letter, and use no dots" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "tailwise.secretName" -}}
{{ .Values.existingSecret | default (include "tailwise.name" .) }}
{{- end }}

{{- define "tailwise.labels" -}}
app.kubernetes.io/name: tailwise
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tailwise.gatewayLabels" -}}
{{ include "tailwise.labels" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "tailwise.redisLabels" -}}
{{ include "tailwise.labels" . }}
app.kubernetes.io/component: redis
{{- end }}

{{/* The user's config, with the keys that must agree with the pod. */}}
{{- define "tailwise.config" -}}
{{- $config := required "config is required: --set-file config=tailwise.toml" .Values.config | fromToml -}}
{{- with $config.Error }}{{ fail (print "config is not TOML: " .) }}{{ end -}}
{{- if not (or $config.tenants $config.auth) -}}
  {{- fail "config needs tenants, or auth = \"none\" to open the API to all who can reach it" -}}
{{- end -}}
{{- range $key, $value := dict "listen" $config.listen "data_dir" $config.data_dir
    "admin.listen" ($config.admin).listen "admin.token" ($config.admin).token "cluster.redis" ($config.cluster).redis -}}
  {{- if $value }}{{ fail (printf "the chart sets %s: remove it from config" $key) }}{{ end -}}
{{- end -}}
{{- range $name, $backend := $config.backends -}}
  {{- include "tailwise.refuseLiteral" (list (printf "backends.%s.api_key" $name) $backend.api_key) -}}
{{- end -}}
{{- range $name, $tenant := $config.tenants -}}
  {{- range get $tenant "keys" | default list -}}
    {{- if not (hasPrefix "sha256:" .) -}}
      {{- include "tailwise.refuseLiteral" (list (printf "tenants.%s.keys" $name) .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $name, $value := ($config.tracing).headers -}}
  {{- include "tailwise.refuseLiteral" (list (printf "tracing.headers.%s" $name) $value) -}}
{{- end -}}
{{- $own := dict "listen" "0.0.0.0:8099" "data_dir" "/var/lib/tailwise"
    "admin" (dict "listen" "0.0.0.0:8098" "token" "file:admin-token") -}}
{{- if ne .Values.redis.source "none" -}}
  {{- $namespace := printf "%s-%s" .Release.Namespace (include "tailwise.name" .) -}}
  {{- $url := eq .Values.redis.source "external" | ternary "file:redis-url" "env:REDIS_URL" -}}
  {{- $_ := set $own "cluster" (dict "redis" $url "namespace" $namespace) -}}
{{- else if or (gt (int .Values.replicas) 1) (hasKey $config "cluster") -}}
  {{- fail "replicas share caps and slots through Redis: set redis.source to bundled or external" -}}
{{- end -}}
{{- mergeOverwrite $own $config | toToml -}}
{{- end }}

{{/* Takes a key and its value. More people may read a ConfigMap than a Secret. */}}
{{- define "tailwise.refuseLiteral" -}}
{{- if and (last .) (not (regexMatch "^(env|file):" (toString (last .)))) -}}
  {{- fail (printf "%s would be in a ConfigMap: put it in secrets, and write \"file:KEY\"" (first .)) -}}
{{- end -}}
{{- end }}

{{/* A config's limits.drain_timeout, in whole seconds. */}}
{{- define "tailwise.drainSeconds" -}}
{{- $text := dig "limits" "drain_timeout" "5m" . | toString | nospace -}}
{{- $part := "[0-9]*\\.?[0-9]+(us|ms|s|m|h|d)" -}}
{{- if not (regexMatch (printf "^(%s)+$" $part) $text) -}}
  {{- fail (printf "limits.drain_timeout is %q: write a duration such as \"1m30s\"" $text) -}}
{{- end -}}
{{- $units := dict "us" 0.000001 "ms" 0.001 "s" 1 "m" 60 "h" 3600 "d" 86400 -}}
{{- $seconds := 0 -}}
{{- range regexFindAll $part $text -1 -}}
  {{- $seconds = mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[a-z]+" .)) | addf $seconds -}}
{{- end -}}
{{- ceil $seconds | int64 -}}
{{- end }}

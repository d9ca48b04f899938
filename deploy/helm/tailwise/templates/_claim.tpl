{{/* Kubernetes refuses a new claim too, but only after the config and the secrets have changed. */}}
{{- define "tailwise.refuseClaimChange" -}}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (include "tailwise.name" .) -}}
  {{- $old := list -}}
  {{- range .spec.volumeClaimTemplates -}}
    {{- $old = list (include "tailwise.bytes" .spec.resources.requests.storage) (.spec.storageClassName | default "") -}}
  {{- end -}}
  {{- $journal := $.Values.journal -}}
  {{- $new := $journal.persistent | ternary (list (include "tailwise.bytes" $journal.size) ($journal.storageClass | default "")) list -}}
  {{- if not (deepEqual $old $new) -}}
    {{- fail "journal cannot change in place: put it back, or follow \"Change the journal's volume\" in docs/how-to/kubernetes.md" -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* A size in bytes. The server stores 2048Mi as 2Gi. */}}
{{- define "tailwise.bytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[A-Za-z]+" .)) | int64 -}}
{{- end }}

{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tailwise.name" . }}
  labels: {{- include "tailwise.gatewayLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  # With the backends down no pod is ready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tailwise.gatewayLabels" . | nindent 6 }}
{{- end }}

# The admin port is left out: what it shows and drains belongs to one pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tailwise.name" . }}
  labels: {{- include "tailwise.gatewayLabels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tailwise.gatewayLabels" . | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.service.port }}, targetPort: api}

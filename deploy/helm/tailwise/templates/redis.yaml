{{- if eq .Values.redis.source "bundled" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tailwise.name" . }}-redis
  labels: {{- include "tailwise.redisLabels" . | nindent 4 }}
spec:
  selector: {{- include "tailwise.redisLabels" . | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tailwise.name" . }}-redis
  labels: {{- include "tailwise.redisLabels" . | nindent 4 }}
spec:
  # Two at once would split the gateways between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tailwise.redisLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tailwise.redisLabels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server, --save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "tailwise.secretName" . }}, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}

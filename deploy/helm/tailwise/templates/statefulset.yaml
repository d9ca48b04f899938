{{- $name := include "tailwise.name" . }}
{{- $config := include "tailwise.config" . | fromToml }}
{{- $scheme := hasKey $config "tls" | ternary "HTTPS" "HTTP" }}
{{- $annotations := .Values.podAnnotations | default dict | deepCopy }}
{{- /* A running gateway refuses to reload another namespace, so a change must replace the pods. */}}
{{- with $config.cluster }}{{ $_ := set $annotations "tailwise/cluster-namespace" .namespace }}{{ end }}
{{- include "tailwise.refuseClaimChange" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "tailwise.gatewayLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ $name }}
  # A pod is not ready until a backend is up, which must not hold back the others.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tailwise.gatewayLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tailwise.gatewayLabels" . | nindent 8 }}
      annotations: {{- toYaml $annotations | nindent 8 }}
    spec:
      # The preStop pause, the drain, and 15 s to flush the journal.
      terminationGracePeriodSeconds: {{ add 5 (include "tailwise.drainSeconds" $config) 15 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each mount would make the keys and the state readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      containers:
        - name: gateway
          image: "{{ required "image.repository is required" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [serve, --config, /etc/tailwise/tailwise.toml]
          {{- if or .Values.env (eq .Values.redis.source "bundled") }}
          env:
            {{- if eq .Values.redis.source "bundled" }}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "tailwise.secretName" . }}, key: redis-password}
            - name: REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@{{ $name }}-redis:6379
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
          ports:
            - {name: api, containerPort: 8099}
            - {name: admin, containerPort: 8098}
          # A tokenizer's first download may take 5 minutes.
          startupProbe:
            httpGet: {path: /health, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: api, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          # After SIGTERM new requests get 503, so let the Service stop sending them first.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tailwise, readOnly: true}
            - {name: journal, mountPath: /var/lib/tailwise}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # One volume, so that a config and the secrets that it names are swapped together.
        - name: config
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: {{ $name }}}
              - secret: {name: {{ include "tailwise.secretName" . }}}
        - {name: tmp, emptyDir: {}}
        {{- if not .Values.journal.persistent }}
        - {name: journal, emptyDir: {sizeLimit: {{ quote .Values.journal.size }}}}
        {{- end }}
  {{- if .Values.journal.persistent }}
  volumeClaimTemplates:
    - metadata: {name: journal}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.journal.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.journal.size }}}
  {{- end }}

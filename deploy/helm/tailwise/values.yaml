image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  # Also for the bundled Redis.
  pullSecrets: []

# Required: the text of a Tailwise config file. Running pods reload it when it changes.
# It goes in a ConfigMap, so it must name its secrets as "file:KEY" or "env:NAME".
# The chart sets listen, data_dir, admin.listen, admin.token and cluster.redis.
config: ""

# Each key becomes a file beside the config, which can name it as "file:KEY". The chart needs
# admin-token, and redis-password or redis-url if `redis.source` says so.
secrets: {}
# Or the name of a Secret of yours with those keys.
existingSecret: ""

# More than one needs Redis.
replicas: 1

redis:
  # none; bundled, one pod whose redis-password must be safe in a URL; or external, at redis-url.
  source: none
  image: redis:8.2-alpine

# A volume for each replica. It must not be a network file system, such as NFS.
# An upgrade cannot change a claim in place: see docs/how-to/kubernetes.md.
journal:
  # If false, the journal, the learnt speeds, admin edits, drains and stops end with the pod.
  persistent: true
  # Leave room above journal.max_size, 1 GiB by default.
  size: 2Gi
  storageClass: ""

service:
  type: ClusterIP
  port: 8099
  annotations: {}

# These need the Prometheus Operator.
monitoring:
  podMonitor: false
  # How Prometheus checks the certificate, if the config has admin.tls.
  tlsConfig: {}
  # --set-file monitoring.rules=deploy/prometheus/alerts.yml
  rules: ""
  # Those by which your Prometheus selects monitors and rules.
  labels: {}

resources:
  requests: {cpu: 500m, memory: 256Mi}
# Further variables for the gateway, as in a container's spec.
env: []
podAnnotations: {}
affinity: {}
# Also for the bundled Redis.
nodeSelector: {}
tolerations: []

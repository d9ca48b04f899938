image: {repository: tailwise, tag: "1", pullSecrets: [registry]}
secrets: {admin-token: a-token, search-key: a-key}
config: |
  [limits]
  drain_timeout = "10m"

  [backends.big]
  url = "http://vllm:8000"
  api_key = "env:VLLM_KEY"
  slots = 8

  [models."qwen2.5-7b"]
  backends = { big = "Qwen/Qwen2.5-7B" }

  [tenants.search]
  keys = ["file:search-key", "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"]
  tokens_per_minute = 2_000_000
  weight = 0.5
env: [{name: VLLM_KEY, value: an-engine-key}]
journal: {size: 5Gi, storageClass: ssd}
service: {type: LoadBalancer, port: 80, annotations: {team: search}}
monitoring: {podMonitor: true, labels: {release: prometheus}}
podAnnotations: {team: search}
nodeSelector: {pool: cpu}
tolerations: [{key: dedicated, operator: Exists}]

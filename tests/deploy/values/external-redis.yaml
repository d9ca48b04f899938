image: {repository: tailwise}
replicas: 2
redis: {source: external}
existingSecret: mine
journal: {persistent: false}
config: |
  auth = "none"
  backends.big.url = "http://vllm:8000"
  cluster.namespace = "shared"

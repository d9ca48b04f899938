image: {repository: tailwise}
replicas: 3
redis: {source: bundled}
secrets: {admin-token: a-token, redis-password: a-password}
config: |
  auth = "none"
  backends.pool = { url = "http://vllm-headless:8000", discover = "dns" }
  tracing.otlp = "http://collector:4318"

image: {repository: tailwise}
secrets: {admin-token: a-token}
config: |
  auth = "none"
  backends.big.url = "http://vllm:8000"

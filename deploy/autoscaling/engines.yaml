# Engines for the gateway to discover. See docs/how-to/kubernetes.md.
apiVersion: v1
kind: Service
metadata:
  name: vllm-headless
spec:
  # Its name then resolves to each ready pod, and not to one address that hides them.
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  # No `replicas`, or each apply would undo the autoscaler's work.
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # The preStop pause, and 30 s for the engine to stop.
      terminationGracePeriodSeconds: 210
      containers:
        - name: vllm
          # Pin the version that you run.
          image: vllm/vllm-openai
          args: [Qwen/Qwen3-8B-AWQ, --served-model-name, qwen3-8b]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # A pod that is not ready leaves DNS, so a busy engine gets time to answer.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # A minute for DNS caches to drop the pod, and two for its last streams.
          lifecycle:
            preStop:
              exec: {command: [sleep, "180"]}

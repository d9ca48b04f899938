# Scales engines.yaml through the Prometheus Adapter, which needs prometheus-adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: vllm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: vllm}
  minReplicas: 1
  maxReplicas: 8
  behavior:
    # An engine takes minutes to start, and its cache ends with it.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 180}]
  metrics:
    - type: External
      external:
        metric:
          name: tailwise_backends_needed
          selector:
            matchLabels: {model: qwen3-8b}
        # Pods = need / averageValue, rounded up. Lower it to keep pods spare while one starts.
        target: {type: AverageValue, averageValue: "1"}

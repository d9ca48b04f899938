# Scales engines.yaml with KEDA. Use this or hpa.yaml, not both.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  # Not 0: need is measured on the engines that run.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An engine takes minutes to start, and its cache ends with it.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 180}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Each replica of the gateway reports the whole fleet's need.
        query: max by (model) (tailwise_backends_needed{model="qwen3-8b"})
        # Pods = need / threshold, rounded up. Lower it to keep pods spare while one starts.
        threshold: "1"
        # Otherwise a missing figure counts as 0, and the fleet shrinks.
        ignoreNullValues: "false"

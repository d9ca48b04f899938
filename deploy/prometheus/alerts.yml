# The scrape job's name must contain "tailwise". The replicas of a job are judged together.
groups:
  - name: tailwise-slo
    rules:
      - record: model:tailwise_slo_budget:ratio
        expr: 1 - max by (namespace, job, model) (tailwise_slo_target_ratio)
      - record: model:tailwise_slo_misses:ratio_rate5m
        expr: |
          sum by (namespace, job, model) (rate(tailwise_slo_requests_total{verdict="missed"}[5m]))
          / sum by (namespace, job, model) (rate(tailwise_slo_requests_total{verdict=~"met|missed"}[5m]))
      - record: model:tailwise_slo_misses:ratio_rate30m
        expr: |
          sum by (namespace, job, model) (rate(tailwise_slo_requests_total{verdict="missed"}[30m]))
          / sum by (namespace, job, model) (rate(tailwise_slo_requests_total{verdict=~"met|missed"}[30m]))
      - record: model:tailwise_slo_misses:ratio_rate1h
        expr: |
          sum by (namespace, job, model) (rate(tailwise_slo_requests_total{verdict="missed"}[1h]))
          / sum by (namespace, job, model) (rate(tailwise_slo_requests_total{verdict=~"met|missed"}[1h]))
      - record: model:tailwise_slo_misses:ratio_rate6h
        expr: |
          sum by (namespace, job, model) (rate(tailwise_slo_requests_total{verdict="missed"}[6h]))
          / sum by (namespace, job, model) (rate(tailwise_slo_requests_total{verdict=~"met|missed"}[6h]))

      # The long window shows that it matters, and the short one that it still goes on.
      # Without the clamp, a P90 target would need 144% of requests to miss.
      # Under ten misses say too little about a quiet model.
      - alert: TailwiseSloFastBurn
        expr: |
          model:tailwise_slo_misses:ratio_rate1h > clamp_max(14.4 * model:tailwise_slo_budget:ratio, 0.9)
          and model:tailwise_slo_misses:ratio_rate5m > clamp_max(14.4 * model:tailwise_slo_budget:ratio, 0.9)
          and sum by (namespace, job, model) (increase(tailwise_slo_requests_total{verdict="missed"}[1h])) >= 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} missed its SLO on {{ $value | humanizePercentage }} of requests in the last hour."
          description: Run `tailwise report --since 1h --by backend` to see where.
      - alert: TailwiseSloSlowBurn
        expr: |
          model:tailwise_slo_misses:ratio_rate6h > clamp_max(6 * model:tailwise_slo_budget:ratio, 0.9)
          and model:tailwise_slo_misses:ratio_rate30m > clamp_max(6 * model:tailwise_slo_budget:ratio, 0.9)
          and sum by (namespace, job, model) (increase(tailwise_slo_requests_total{verdict="missed"}[6h])) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} missed its SLO on {{ $value | humanizePercentage }} of requests in the last 6 hours."
          description: Run `tailwise report --since 6h --by concurrency` to see if the fleet is too small.
      # Requests with no target, such as audio, burn no budget when they fail.
      - alert: TailwiseRequestsFailing
        expr: |
          sum by (namespace, job, model) (rate(tailwise_requests_total{outcome="error"}[5m]))
          / sum by (namespace, job, model) (rate(tailwise_requests_total{outcome=~"ok|error"}[5m])) > 0.1
          and sum by (namespace, job, model) (increase(tailwise_requests_total{outcome="error"}[5m])) >= 10
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail."
          description: Run `tailwise report --since 1h --by backend` to see where.

  - name: tailwise-backends
    rules:
      - alert: TailwiseBackendSlowed
        expr: max by (namespace, job, model, backend) (tailwise_backend_slowed) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is much slower than usual for {{ $labels.model }}."
          description: Look for a throttled or shared GPU, or a model that has spilled to RAM.
      - alert: TailwiseBackendOffGpu
        expr: max by (namespace, job, backend) (tailwise_backend_finding{kind=~"spilled_to_ram|no_gpu"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} holds some or all of a model in RAM."
          description: Run `tailwise check` to see what to change.
      - alert: TailwiseBackendUnlikePeers
        expr: max by (namespace, job, model, backend, sign) (tailwise_backend_unlike_peers) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} answers unlike its peers for {{ $labels.model }} ({{ $labels.sign }})."
          description: Run `tailwise report --since 1h` for the evidence, and `tailwise verify` for the cause.
      # A drained backend is down on purpose.
      - alert: TailwiseBackendHanging
        expr: sum by (namespace, job, backend) (increase(tailwise_overdue_attempts_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} takes requests and sends no first token."
          description: Its probes may still pass. Look at the engine's log, and restart it if it hangs.
      - alert: TailwiseBackendDown
        expr: max by (namespace, job, backend) (tailwise_backend_up == 0 unless tailwise_backend_draining == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is down or ejected."
          description: The gateway's log has the cause.
      - alert: TailwiseNoBackend
        expr: max by (namespace, job) (tailwise_backend_up * (1 - tailwise_backend_draining)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Every backend is down, ejected or drained.
          description: GET /api/backends on the admin listener gives their states.

  - name: tailwise-tenants
    rules:
      - alert: TailwiseBudgetNearlySpent
        expr: max by (namespace, job, tenant, kind) (tailwise_tenant_budget_used_ratio) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has spent {{ $value | humanizePercentage }} of its budget of {{ $labels.kind }}."
          description: At 100% its requests get 429 until the period ends, or the budget is raised.

  - name: tailwise-gateway
    rules:
      - alert: TailwiseDown
        expr: max by (namespace, job) (up{job=~".*tailwise.*"}) == 0 or absent(up{job=~".*tailwise.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers Prometheus.
          description: If it is running, check the scrape's admin token.
      - alert: TailwiseConfigInvalid
        expr: tailwise_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs an older config, and would not survive a restart."
          description: GET /api/config on the admin listener gives the fault in the file.
      - alert: TailwiseJournalDropping
        expr: increase(tailwise_journal_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is losing journal records."
          description: Requests are still served. Check the disk under the data folder.
      - alert: TailwiseRedisUnreachable
        expr: tailwise_cluster_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis."
          description: Until it can, it does not see what the other replicas use of caps and slots.

# For `promtool test rules`. A sample comes each minute, and a case with no exp_alerts expects none.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: half of the requests miss for 30 minutes, over two replicas
    interval: 1m
    input_series:
      - {series: 'tailwise_slo_target_ratio{model="m", instance="a"}', values: 0.99x120}
      - {series: 'tailwise_slo_target_ratio{model="m", instance="b"}', values: 0.99x120}
      - {series: 'tailwise_slo_requests_total{model="m", instance="a", verdict="met"}', values: 0+100x60 6050+50x29 7600+100x29}
      - {series: 'tailwise_slo_requests_total{model="m", instance="b", verdict="missed"}', values: 0x60 50+50x29 1500x29}
      - {series: 'tailwise_slo_requests_total{model="m", instance="b", verdict="unjudged"}', values: 0+900x120}
    alert_rule_test:
      # Only the short window is over.
      - {eval_time: 70m, alertname: TailwiseSloFastBurn}
      - eval_time: 90m
        alertname: TailwiseSloFastBurn
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations:
              summary: m missed its SLO on 25% of requests in the last hour.
              description: &by-backend Run `tailwise report --since 1h --by backend` to see where.
      # Only the long one is.
      - {eval_time: 100m, alertname: TailwiseSloFastBurn}

  - name: requests fail that no target applies to
    interval: 1m
    input_series:
      - {series: 'tailwise_requests_total{model="audio", outcome="ok"}', values: 0+30x20}
      - {series: 'tailwise_requests_total{model="audio", outcome="error"}', values: 0+10x20}
      - {series: 'tailwise_requests_total{model="well", outcome="ok"}', values: 0+990x20}
      - {series: 'tailwise_requests_total{model="well", outcome="error"}', values: 0+10x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: TailwiseRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, model: audio}
            exp_annotations:
              summary: 25% of requests for audio fail.
              description: *by-backend
      # They have not failed for long enough.
      - {eval_time: 3m, alertname: TailwiseRequestsFailing}

  - name: a tenth miss for six hours, which only a P90 target allows
    interval: 1m
    input_series:
      - {series: 'tailwise_slo_target_ratio{model="p99"}', values: 0.99x400}
      - {series: 'tailwise_slo_requests_total{model="p99", verdict="met"}', values: 0+90x400}
      - {series: 'tailwise_slo_requests_total{model="p99", verdict="missed"}', values: 0+10x360 3600x39}
      - {series: 'tailwise_slo_target_ratio{model="p90"}', values: 0.9x400}
      - {series: 'tailwise_slo_requests_total{model="p90", verdict="met"}', values: 0+90x400}
      - {series: 'tailwise_slo_requests_total{model="p90", verdict="missed"}', values: 0+10x400}
    alert_rule_test:
      - {eval_time: 6h, alertname: TailwiseSloFastBurn}
      - eval_time: 6h
        alertname: TailwiseSloSlowBurn
        exp_alerts:
          - exp_labels: {severity: warning, model: p99}
            exp_annotations:
              summary: p99 missed its SLO on 10% of requests in the last 6 hours.
              description: Run `tailwise report --since 6h --by concurrency` to see if the fleet is too small.
      - {eval_time: 390m, alertname: TailwiseSloSlowBurn}

  - name: every request misses, on a busy model with a P90 target and on a quiet one
    interval: 1m
    input_series:
      - {series: 'tailwise_slo_target_ratio{model="busy"}', values: 0.9x60}
      - {series: 'tailwise_slo_requests_total{model="busy", verdict="missed"}', values: 0+100x60}
      - {series: 'tailwise_slo_target_ratio{model="quiet"}', values: 0.99x60}
      - {series: 'tailwise_slo_requests_total{model="quiet", verdict="missed"}', values: 0x55 1+1x4}
    alert_rule_test:
      - eval_time: 1h
        alertname: TailwiseSloFastBurn
        exp_alerts:
          - exp_labels: {severity: critical, model: busy}
            exp_annotations:
              summary: busy missed its SLO on 100% of requests in the last hour.
              description: *by-backend

  - name: one backend stays slow and another recovers
    interval: 1m
    input_series:
      - {series: 'tailwise_backend_slowed{model="m", backend="big", instance="a"}', values: 1x15}
      - {series: 'tailwise_backend_slowed{model="m", backend="big", instance="b"}', values: 1x15}
      - {series: 'tailwise_backend_slowed{model="m", backend="desk"}', values: 1x5 0x9}
    alert_rule_test:
      - {eval_time: 5m, alertname: TailwiseBackendSlowed}
      - eval_time: 15m
        alertname: TailwiseBackendSlowed
        exp_alerts:
          - exp_labels: {severity: warning, model: m, backend: big}
            exp_annotations:
              summary: big is much slower than usual for m.
              description: Look for a throttled or shared GPU, or a model that has spilled to RAM.

  - name: one backend stays spilled, one recovers, and one has a fault that does not change
    interval: 1m
    input_series:
      - {series: 'tailwise_backend_finding{backend="desk", kind="spilled_to_ram"}', values: 1x15}
      - {series: 'tailwise_backend_finding{backend="mended", kind="no_gpu"}', values: 1x5 0x9}
      - {series: 'tailwise_backend_finding{backend="small", kind="one_at_a_time"}', values: 1x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: TailwiseBackendOffGpu}
      - eval_time: 15m
        alertname: TailwiseBackendOffGpu
        exp_alerts:
          - exp_labels: {severity: warning, backend: desk}
            exp_annotations:
              summary: desk holds some or all of a model in RAM.
              description: Run `tailwise check` to see what to change.

  - name: one backend keeps giving empty replies and another stops
    interval: 1m
    input_series:
      - {series: 'tailwise_backend_unlike_peers{model="m", backend="big", sign="empty"}', values: 1x10}
      - {series: 'tailwise_backend_unlike_peers{model="m", backend="desk", sign="empty"}', values: 1x2 0x7}
    alert_rule_test:
      - {eval_time: 2m, alertname: TailwiseBackendUnlikePeers}
      - eval_time: 10m
        alertname: TailwiseBackendUnlikePeers
        exp_alerts:
          - exp_labels: {severity: warning, model: m, backend: big, sign: empty}
            exp_annotations:
              summary: big answers unlike its peers for m (empty).
              description: Run `tailwise report --since 1h` for the evidence, and `tailwise verify` for the cause.

  - name: one backend dies, one is drained and stopped, and then the last is drained
    interval: 1m
    input_series:
      - {series: 'tailwise_backend_up{backend="dead"}', values: 0x15}
      - {series: 'tailwise_backend_draining{backend="dead"}', values: 0x15}
      - {series: 'tailwise_backend_up{backend="stopped"}', values: 0x15}
      - {series: 'tailwise_backend_draining{backend="stopped"}', values: 1x15}
      - {series: 'tailwise_backend_up{backend="last"}', values: 1x15}
      - {series: 'tailwise_backend_draining{backend="last"}', values: 0x10 1x4}
    alert_rule_test:
      - {eval_time: 3m, alertname: TailwiseBackendDown}
      - eval_time: 10m
        alertname: TailwiseBackendDown
        exp_alerts:
          - exp_labels: {severity: warning, backend: dead}
            exp_annotations:
              summary: dead is down or ejected.
              description: The gateway's log has the cause.
      - {eval_time: 10m, alertname: TailwiseNoBackend}
      - eval_time: 15m
        alertname: TailwiseNoBackend
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Every backend is down, ejected or drained.
              description: GET /api/backends on the admin listener gives their states.

  - name: one replica stops answering, then both, and then they are no longer targets
    interval: 1m
    input_series:
      - {series: 'up{job="llm/a-tailwise", instance="a"}', values: 0x10 stale}
      - {series: 'up{job="llm/a-tailwise", instance="b"}', values: 1x5 0x4 stale}
      - {series: 'up{job="node"}', values: 0x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: TailwiseDown}
      - eval_time: 10m
        alertname: TailwiseDown
        exp_alerts:
          - exp_labels: {severity: critical, job: llm/a-tailwise}
            exp_annotations: &down
              summary: No gateway answers Prometheus.
              description: If it is running, check the scrape's admin token.
      - eval_time: 15m
        alertname: TailwiseDown
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *down}]

  - name: a replica's config, disk and Redis fail for ten minutes
    interval: 1m
    input_series:
      - {series: 'tailwise_config_valid{instance="a"}', values: 0x10 1x19}
      - {series: 'tailwise_journal_dropped_total{instance="a"}', values: 0+5x10 50x19}
      - {series: 'tailwise_cluster_up{instance="a"}', values: 0x10 1x19}
    alert_rule_test:
      - eval_time: 10m
        alertname: TailwiseConfigInvalid
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a runs an older config, and would not survive a restart.
              description: GET /api/config on the admin listener gives the fault in the file.
      - eval_time: 10m
        alertname: TailwiseJournalDropping
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a is losing journal records.
              description: Requests are still served. Check the disk under the data folder.
      - eval_time: 10m
        alertname: TailwiseRedisUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a cannot reach Redis.
              description: Until it can, it does not see what the other replicas use of caps and slots.
      - {eval_time: 30m, alertname: TailwiseConfigInvalid}
      - {eval_time: 30m, alertname: TailwiseJournalDropping}
      - {eval_time: 30m, alertname: TailwiseRedisUnreachable}

  - name: a tenant spends its budget through two replicas, and the period ends
    interval: 1m
    input_series:
      - {series: 'tailwise_tenant_budget_used_ratio{tenant="t", kind="cost", instance="a"}', values: 0.79 0.8 0}
      - {series: 'tailwise_tenant_budget_used_ratio{tenant="t", kind="cost", instance="b"}', values: 0.79 0.8 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: TailwiseBudgetNearlySpent}
      - eval_time: 1m
        alertname: TailwiseBudgetNearlySpent
        exp_alerts:
          - exp_labels: {severity: warning, tenant: t, kind: cost}
            exp_annotations:
              summary: t has spent 80% of its budget of cost.
              description: At 100% its requests get 429 until the period ends, or the budget is raised.
      - {eval_time: 2m, alertname: TailwiseBudgetNearlySpent}

  - name: one backend hangs for a while and another never does
    interval: 1m
    input_series:
      - {series: 'tailwise_overdue_attempts_total{backend="hung", instance="a"}', values: 0x4 1x15}
      - {series: 'tailwise_overdue_attempts_total{backend="hung", instance="b"}', values: 0x4 3x15}
      - {series: 'tailwise_overdue_attempts_total{backend="well"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: TailwiseBackendHanging}
      - eval_time: 6m
        alertname: TailwiseBackendHanging
        exp_alerts:
          - exp_labels: {severity: warning, backend: hung}
            exp_annotations:
              summary: hung takes requests and sends no first token.
              description: Its probes may still pass. Look at the engine's log, and restart it if it hangs.
      - {eval_time: 15m, alertname: TailwiseBackendHanging}

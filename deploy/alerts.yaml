# Prometheus alert rules. List this file under `rule_files`; docs/operating/metrics.md describes each series.
groups:
  - name: ratelimit
    rules:
      - alert: RatelimitDown
        # The second half picks out this server's targets, whatever their job is called.
        expr: up == 0 and on (job, instance) last_over_time(ratelimit_keys[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          description: Clients that cannot reach a server follow their own failure policy, which is open by default.

      - alert: RatelimitRedisDown
        expr: max by (job, node) (ratelimit_breaker_open) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Redis at {{ $labels.node }} cannot be reached"
          description: Each limiter's `fail` policy is answering, so limits are lifted, local or closed.

      - alert: RatelimitDegraded
        expr: >-
          sum by (job, limiter) (rate(ratelimit_degraded_total[5m]))
          / sum by (job, limiter) (rate(ratelimit_decisions_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the verdicts of {{ $labels.limiter }} are degraded"
          description: Redis is failing, or slower than `store_timeout`, or the server is shedding calls.

      - alert: RatelimitShedding
        expr: increase(ratelimit_shed_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is shedding calls"
          description: >-
            Calls cannot be decided in time, so they are counted in the process or denied.
            Check the latency of Redis, then add workers or replicas.

      - alert: RatelimitSlow
        expr: >-
          histogram_quantile(0.99, sum by (job, le) (rate(ratelimit_call_duration_seconds_bucket[5m]))) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One call in a hundred takes {{ $value | humanizeDuration }} or more"
          description: By default Envoy waits 20 ms, then admits the request. Compare with the store's latency.

      - alert: RatelimitCallsRefused
        expr: >-
          sum by (job) (rate(ratelimit_call_errors_total[5m]))
          / sum by (job) (rate(ratelimit_call_duration_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls end in an error"
          description: See the errors by code. NOT_FOUND is an unknown limiter, and UNAUTHENTICATED a bad token.

      - alert: RatelimitEvicting
        expr: increase(ratelimit_evictions_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is forgetting keys that have usage"
          description: A forgotten key starts afresh. Raise `max_keys`, or count in Redis.

      - alert: RatelimitReloadFailed
        # A broken file counts once, so this compares the times at which each result was last seen.
        expr: >-
          max_over_time(timestamp(increase(ratelimit_reloads_total{result="error"}[2m]) > 0)[1h:15s])
          unless ignoring (result) (
            max_over_time(timestamp(increase(ratelimit_reloads_total{result="success"}[2m]) > 0)[1h:15s])
            >= ignoring (result)
            max_over_time(timestamp(increase(ratelimit_reloads_total{result="error"}[2m]) > 0)[1h:15s])
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a changed configuration"
          description: The old rules are in force, and a restart may fail. The server's log names the mistake.

# docs/monitoring.md says what to do for each. alerts.test.yaml holds their tests.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tokenmill
spec:
  groups:
    - name: tokenmill-training
      rules:
        - alert: TokenmillRunStalled
          # A range still sees a run that has ended. The plain series after `and` does not.
          expr: |
            max by (namespace, run) (
              changes(ray_tokenmill_train_step[5m]) == 0 and ray_tokenmill_train_step
            )
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} has made no step for 15 minutes or more"
        - alert: TokenmillRunDiverging
          # The other objectives' losses are not meant to fall steadily.
          expr: |
            max by (namespace, run) (
              avg_over_time(ray_tokenmill_train_loss{objective=~"pretrain|sft"}[10m])
              / min_over_time(avg_over_time(ray_tokenmill_train_loss[10m])[6h:5m])
              and ray_tokenmill_train_loss
            ) > 1.3
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "The loss of {{ $labels.run }} is far above its best of the last six hours"
        - alert: TokenmillRunSkippingSteps
          # It outlasts the run, which ends itself after a few more.
          expr: max by (namespace, run) (max_over_time(ray_tokenmill_train_skipped_in_a_row[15m])) >= 3
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} skipped {{ $value }} steps in a row"

    - name: tokenmill-serving
      rules:
        - alert: TokenmillSlowFirstToken
          expr: |
            histogram_quantile(0.95, sum by (namespace, service, le) (
              rate(tokenmill_time_to_first_token_seconds_bucket[5m])
            )) > 5
          for: 10m # longer than one start from zero replicas stays in the range
          labels: {severity: warning}
          annotations:
            summary: "Over 5% of the requests to {{ $labels.service }} wait 5 s for a first token"
        - alert: TokenmillSlowTokens
          expr: |
            histogram_quantile(0.95, sum by (namespace, service, le) (
              rate(tokenmill_inter_token_seconds_bucket[5m])
            )) > 0.25
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Over 5% of the requests to {{ $labels.service }} get under 4 tokens/s"
        - alert: TokenmillErrors
          # Only requests that an engine began are counted, so with none up this is infinite.
          expr: |
            sum by (namespace, service) (rate(tokenmill_errors_total{status=~"5..|429"}[5m]))
            / sum by (namespace, service) (rate(tokenmill_requests_total[5m])) > 0.05
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.service }} fails or turns away over 5 requests for 100 it begins"
        - alert: TokenmillKvCacheExhausted
          expr: |
            count by (namespace, service) (
              avg_over_time(tokenmill_kv_cache_usage_ratio[5m]) > 0.9
              or rate(tokenmill_preemptions_total[5m]) > 0.1
            )
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "The KV cache is full on {{ $value }} of the replicas of {{ $labels.service }}"

    - name: tokenmill-monitoring
      rules:
        - alert: TokenmillScrapeFailing
          expr: max by (namespace, job, pod) (up{job=~".+/tokenmill-(ray|service)"}) == 0
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: "Prometheus cannot read {{ $labels.pod }}, so the other alerts are blind to it"

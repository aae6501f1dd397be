# For `promtool test rules`, beside a rules.yaml that holds the `spec` of alerts.yaml.
# Each test has series that must alert, and others that must not.
rule_files: [rules.yaml]
tests:
  - name: only a run that is still there can stall
    interval: 1m
    input_series:
      - {series: 'ray_tokenmill_train_step{run="stuck"}', values: 0+10x10 100x50}
      - {series: 'ray_tokenmill_train_step{run="healthy"}', values: 0+10x60}
      - {series: 'ray_tokenmill_train_step{run="ended"}', values: 0+10x10 stale}
      - {series: 'ray_tokenmill_train_step{run="stuck, then stopped"}', values: 100x33 stale}
      - {series: 'ray_tokenmill_train_step{run="resuming"}', values: 0+10x10 stale _x13 100x12 110+10x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: TokenmillRunStalled}
      - eval_time: 35m
        alertname: TokenmillRunStalled
        exp_alerts:
          - exp_labels: {run: stuck, severity: critical}
            exp_annotations: {summary: stuck has made no step for 15 minutes or more}

  - name: a loss that stays high is divergence, and a spike is not
    interval: 1m
    input_series:
      - {series: 'ray_tokenmill_train_loss{run="bad",objective="pretrain"}', values: 3x60 7x30}
      - {series: 'ray_tokenmill_train_loss{run="new",objective="pretrain"}', values: 10-0.08x90}
      - {series: 'ray_tokenmill_train_loss{run="spike",objective="sft"}', values: 3x75 9 3x15}
      - {series: 'ray_tokenmill_train_loss{run="policy",objective="grpo"}', values: 0.01x60 0.2x30}
      - {series: 'ray_tokenmill_train_loss{run="stopped",objective="sft"}', values: 3x60 7x20 stale}
    alert_rule_test:
      - eval_time: 85m
        alertname: TokenmillRunDiverging
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: The loss of bad is far above its best of the last six hours}

  - name: a run that skipped its way to an end alerts for a while
    interval: 1m
    input_series:
      - {series: 'ray_tokenmill_train_skipped_in_a_row{run="dead"}', values: 0x5 10 stale}
      - {series: 'ray_tokenmill_train_skipped_in_a_row{run="healthy"}', values: 0x5 2 0x30}
    alert_rule_test:
      - eval_time: 15m
        alertname: TokenmillRunSkippingSteps
        exp_alerts:
          - exp_labels: {run: dead, severity: critical}
            exp_annotations: {summary: dead skipped 10 steps in a row}
      - {eval_time: 25m, alertname: TokenmillRunSkippingSteps}

  - name: slow first tokens, but not one cold start
    interval: 1m
    input_series:
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="slow",le="5.0"}', values: 0+90x30}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="slow",le="10.0"}', values: 0+100x30}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="slow",le="+Inf"}', values: 0+100x30}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="quick",le="5.0"}', values: 0+98x30}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="quick",le="10.0"}', values: 0+100x30}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="quick",le="+Inf"}', values: 0+100x30}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="cold",le="5.0"}', values: 0x30}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="cold",le="10.0"}', values: 0x16 1x14}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{service="cold",le="+Inf"}', values: 0x16 1x14}
    alert_rule_test:
      - eval_time: 20m
        alertname: TokenmillSlowFirstToken
        exp_alerts:
          - exp_labels: {service: slow, severity: warning}
            exp_annotations: {summary: Over 5% of the requests to slow wait 5 s for a first token}

  - name: slow tokens
    interval: 1m
    input_series:
      - {series: 'tokenmill_inter_token_seconds_bucket{service="slow",le="0.25"}', values: 0+90x30}
      - {series: 'tokenmill_inter_token_seconds_bucket{service="slow",le="0.5"}', values: 0+100x30}
      - {series: 'tokenmill_inter_token_seconds_bucket{service="slow",le="+Inf"}', values: 0+100x30}
      - {series: 'tokenmill_inter_token_seconds_bucket{service="quick",le="0.25"}', values: 0+98x30}
      - {series: 'tokenmill_inter_token_seconds_bucket{service="quick",le="0.5"}', values: 0+100x30}
      - {series: 'tokenmill_inter_token_seconds_bucket{service="quick",le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: TokenmillSlowTokens
        exp_alerts:
          - exp_labels: {service: slow, severity: warning}
            exp_annotations: {summary: Over 5% of the requests to slow get under 4 tokens/s}

  - name: the service's errors count, and its clients' mistakes do not
    interval: 1m
    input_series:
      - {series: 'tokenmill_requests_total{service="full"}', values: 0+100x30}
      - {series: 'tokenmill_errors_total{service="full",status="429"}', values: 0+10x30}
      - {series: 'tokenmill_requests_total{service="down"}', values: 7x30}
      - {series: 'tokenmill_errors_total{service="down",status="503"}', values: 0+3x30}
      - {series: 'tokenmill_requests_total{service="healthy"}', values: 0+100x30}
      - {series: 'tokenmill_errors_total{service="healthy",status="400"}', values: 0+50x30}
      - {series: 'tokenmill_errors_total{service="healthy",status="500"}', values: 0+1x30}
      - {series: 'tokenmill_requests_total{service="idle"}', values: 7x30}
      - {series: 'tokenmill_errors_total{service="idle",status="500"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: TokenmillErrors
        exp_alerts:
          - exp_labels: {service: full, severity: critical}
            exp_annotations: {summary: full fails or turns away over 5 requests for 100 it begins}
          - exp_labels: {service: down, severity: critical}
            exp_annotations: {summary: down fails or turns away over 5 requests for 100 it begins}

  - name: a cache is exhausted when it is full, or requests are put back
    interval: 1m
    input_series:
      - {series: 'tokenmill_kv_cache_usage_ratio{service="tight",replica="a"}', values: 0.97x30}
      - {series: 'tokenmill_kv_cache_usage_ratio{service="tight",replica="b"}', values: 0.7x30}
      - {series: 'tokenmill_preemptions_total{service="tight",replica="b"}', values: 0+20x30}
      - {series: 'tokenmill_kv_cache_usage_ratio{service="roomy",replica="c"}', values: 0.8x30}
      - {series: 'tokenmill_preemptions_total{service="roomy",replica="c"}', values: 0+1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: TokenmillKvCacheExhausted
        exp_alerts:
          - exp_labels: {service: tight, severity: warning}
            exp_annotations: {summary: The KV cache is full on 2 of the replicas of tight}

  - name: our own pods that cannot be read
    interval: 1m
    input_series:
      - {series: 'up{job="lab/tokenmill-ray",pod="head"}', values: 0x30}
      - {series: 'up{job="lab/tokenmill-service",pod="starting"}', values: _x9 0x20}
      - {series: 'up{job="lab/another",pod="other"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: TokenmillScrapeFailing
        exp_alerts:
          - exp_labels: {job: lab/tokenmill-ray, pod: head, severity: critical}
            exp_annotations:
              summary: Prometheus cannot read head, so the other alerts are blind to it

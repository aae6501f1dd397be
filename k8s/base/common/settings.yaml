apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenmill-environment
  namespace: tokenmill
data:
  HOME: /home/tokenmill
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: "nowhere:"  # or Ray reports that reporting is off
  # A stopped job has this long to save. A pod that is told to go has a little longer, which is also
  # more than the ten minutes that a replica has for its open requests.
  RAY_JOB_STOP_WAIT_TIME_S: "600"
  RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "630"
  # As in tokenmill_jobs/launcher.py.
  RAY_TRAIN_HEALTH_CHECK_INTERVAL_S: "0.2"
  RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S: "1"
  RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
  RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
  RAY_SERVE_LOG_TO_STDERR: "0"
  RAY_SERVE_FREEZE_GC_ON_STARTUP: "1"
  RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.4"
  RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
  RAY_io_context_event_loop_lag_collection_interval_ms: "-1"
  RAY_task_events_report_interval_ms: "5000"
  RAY_ENABLE_AUTO_CONNECT: "0"
  RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO: "0"
  HF_HUB_DISABLE_PROGRESS_BARS: "1"
---
# Unless this file is in its home, Ray's head asks cloud metadata addresses where it is.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenmill-ray-home
  namespace: tokenmill
data:
  ray_bootstrap_config.yaml: "{}"

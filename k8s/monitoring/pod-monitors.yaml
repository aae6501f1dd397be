# Ray's own metrics, and with them those of training runs.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tokenmill-ray
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: tokenmill
  podMetricsEndpoints:
    - port: metrics
      interval: 15s # Ray keeps the last figures of a run that has ended for only 20 s
      authorization:
        credentials: {name: tokenmill-ray-token, key: auth_token}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tokenmill-service
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: tokenmill
      # Every pod's proxy forwards /metrics to the one API front, so only one may be asked.
      ray.io/node-type: head
    matchExpressions:
      - {key: ray.io/serve, operator: Exists} # KubeRay puts it on the pods of a RayService
  podMetricsEndpoints:
    - port: serve
      interval: 15s
      authorization:
        credentials: {name: tokenmill-keys, key: api-key}
      relabelings:
        # A RayService's clusters have its name and a suffix, which each upgrade changes.
        - sourceLabels: [__meta_kubernetes_pod_label_ray_io_cluster]
          regex: (.+)-[a-z0-9]{5}
          targetLabel: service

# For a cluster with the Prometheus operator. It must be in the namespace of the Ray clusters.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenmill
labels:
  - pairs:
      app.kubernetes.io/part-of: tokenmill
resources:
  - pod-monitors.yaml
  - alerts.yaml
configMapGenerator:
  - name: tokenmill-dashboards
    files:
      - tokenmill-training.json
      - tokenmill-serving.json
    options:
      disableNameSuffixHash: true # or each edit would leave a second copy for Grafana to find
      labels:
        grafana_dashboard: "1"

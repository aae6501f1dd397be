# What all jobs and services of a namespace share. The Secrets are made by hand: docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - settings.yaml
  - storage.yaml
  - network.yaml
  - redis.yaml

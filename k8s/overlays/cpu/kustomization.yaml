# For a cluster without GPUs. It removes the first two worker groups, which have them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayCluster}
    patch: |
      - {op: remove, path: /spec/workerGroupSpecs/1}
      - {op: remove, path: /spec/workerGroupSpecs/0}
  # A job shares out the cores that it finds, so one pod is there from the start.
  - target: {kind: RayJob}
    patch: |
      - {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/1}
      - {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/0}
      - {op: add, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 1}
  - target: {kind: RayService}
    patch: |
      - {op: remove, path: /spec/rayClusterConfig/workerGroupSpecs/1}
      - {op: remove, path: /spec/rayClusterConfig/workerGroupSpecs/0}

# The job waits in the LocalQueue `tokenmill` until all its pods can start. Kueue admits a fixed
# size, so the job keeps only its first worker group, at its largest, and has no autoscaler.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: add, path: /metadata/labels/kueue.x-k8s.io~1queue-name, value: tokenmill}
      - {op: remove, path: /spec/rayClusterSpec/enableInTreeAutoscaling}
      - {op: remove, path: /spec/rayClusterSpec/autoscalerOptions}
      - {op: move, from: /spec/rayClusterSpec/workerGroupSpecs/0, path: /kept}
      - {op: remove, path: /kept/priority}
      - {op: copy, from: /kept/maxReplicas, path: /kept/replicas}
      - {op: copy, from: /kept/maxReplicas, path: /kept/minReplicas}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs, value: []}
      - {op: move, from: /kept, path: /spec/rayClusterSpec/workerGroupSpecs/0}

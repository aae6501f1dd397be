# For runs, data and models in buckets. /shared becomes scratch space of each pod's own, so name
# s3:// or gs:// paths in the recipe and in the Serve config.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: tokenmill-shared, namespace: tokenmill}
  - target: {kind: RayCluster}
    patch: |
      - op: replace
        path: /spec/headGroupSpec/template/spec/volumes/0
        value: {name: shared, emptyDir: {}}
replacements:
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.volumes.0}
    targets:
      - select: {kind: RayCluster}
        fieldPaths:
          - spec.workerGroupSpecs.*.template.spec.volumes.0
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.spec.volumes.0
          - spec.rayClusterSpec.workerGroupSpecs.*.template.spec.volumes.0
      - select: {kind: RayService}
        fieldPaths:
          - spec.rayClusterConfig.headGroupSpec.template.spec.volumes.0
          - spec.rayClusterConfig.workerGroupSpecs.*.template.spec.volumes.0

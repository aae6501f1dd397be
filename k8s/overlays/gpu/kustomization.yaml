# Training and the engines run on GPUs. CPU groups remain for building data.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: tokenmill run /etc/tokenmill/recipe.yaml train.device=cuda
  - target: {kind: RayService}
    patch: |
      - {op: remove, path: /spec/rayClusterConfig/workerGroupSpecs/3}
      - {op: remove, path: /spec/rayClusterConfig/workerGroupSpecs/2}
  - path: serve-config.yaml

"""Plain manifests for one job or service, made from the kustomize base."""

apiVersion: v1
kind: Namespace
metadata:
  name: tokenmill
  labels:
    pod-security.kubernetes.io/enforce: restricted
    tokenmill/client: "true"

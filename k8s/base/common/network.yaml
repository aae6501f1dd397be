# Whatever is not allowed here is refused, cloud metadata addresses included.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenmill-ingress
  namespace: tokenmill
spec:
  podSelector: &ours
    matchLabels:
      app.kubernetes.io/part-of: tokenmill
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *ours
    - from:  # the operator submits work, and checks the head's proxy
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kuberay
      ports: [{port: 8265}, {port: 8000}]
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports: [{port: 8080}, {port: 8000}]
    - from:
        - namespaceSelector:
            matchLabels:
              tokenmill/client: "true"
      ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenmill-egress
  namespace: tokenmill
spec:
  podSelector: &ours
    matchLabels:
      app.kubernetes.io/part-of: tokenmill
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector: *ours
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    # Buckets, the Hub and wandb; and Kubernetes' own API, for the autoscaler.
    - ports: [{port: 443}, {port: 6443}]

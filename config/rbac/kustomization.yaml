apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - core.yaml
  - subnet.yaml
  - agent.yaml
  - dns.yaml
  - edge.yaml
  - users.yaml

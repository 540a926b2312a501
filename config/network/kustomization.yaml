# Moorline as the cluster's pod network: the agent is on, and the operator runs on the host's network.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../default
patches:
  - path: operator.yaml

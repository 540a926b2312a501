# The CRDs, RBAC and the operator. It starts no agent and changes no node's network.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds.yaml
  - operator.yaml
  - ../rbac

# Installs Moorline with OLM v0. Replace the catalog image below with the one that you built.
apiVersion: v1
kind: Namespace
metadata:
  name: moorline-system
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
# GKE admits the operator's and the agents' pods only with this quota, which a bundle cannot contain.
apiVersion: v1
kind: ResourceQuota
metadata: {name: moorline-critical-pods, namespace: moorline-system}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}]
---
apiVersion: operators.coreos.com/v1alpha1
kind: CatalogSource
metadata: {name: moorline, namespace: moorline-system}
spec:
  sourceType: grpc
  image: localhost/moorline-catalog:0.2.0
---
# An OperatorGroup with no target namespaces selects all namespaces.
apiVersion: operators.coreos.com/v1
kind: OperatorGroup
metadata: {name: moorline, namespace: moorline-system}
---
apiVersion: operators.coreos.com/v1alpha1
kind: Subscription
metadata: {name: moorline, namespace: moorline-system}
spec:
  name: moorline
  channel: alpha
  source: moorline
  sourceNamespace: moorline-system

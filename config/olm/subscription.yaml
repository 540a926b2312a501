# Installs Moorline with OLM v0. Put the catalog image that you built in place of the one below.
apiVersion: v1
kind: Namespace
metadata:
  name: moorline-system
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: operators.coreos.com/v1alpha1
kind: CatalogSource
metadata: {name: moorline, namespace: moorline-system}
spec:
  sourceType: grpc
  image: localhost/moorline-catalog:0.1.0
---
# With no target namespaces, it selects all.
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

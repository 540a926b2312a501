# Installs Moorline with OLM v1. Replace the catalog image below with the one that you built.
apiVersion: v1
kind: Namespace
metadata:
  name: moorline-system
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: olm.operatorframework.io/v1
kind: ClusterCatalog
metadata: {name: moorline}
spec:
  source:
    type: Image
    image: {ref: "localhost/moorline-catalog:0.2.0"}
---
apiVersion: olm.operatorframework.io/v1
kind: ClusterExtension
metadata: {name: moorline}
spec:
  namespace: moorline-system
  # OLM 1.10 and earlier also need an account that may install the bundle:
  # serviceAccount: {name: moorline-installer}
  source:
    sourceType: Catalog
    catalog: {packageName: moorline}

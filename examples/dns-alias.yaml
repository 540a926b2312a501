# A name for one node, Ready or not. node/role=control-plane/internal would name every node of a role.
apiVersion: moorline.dev/v1alpha1
kind: DnsBinding
metadata:
  name: flagship
  namespace: default
spec:
  names: [flagship.moorline.internal]
  source:
    alias: node/shop-1/internal

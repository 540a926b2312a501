# One name for all the shops that are Ready. The built-in server answers for moorline.internal
# without needing a DnsProvider.
apiVersion: moorline.dev/v1alpha1
kind: DnsBinding
metadata:
  name: shops
  namespace: default
spec:
  names: [shops.moorline.internal]
  source:
    nodes:
      selector:
        matchLabels: {site-kind: shop}
---
# "{node}" gives each shop a name of its own, such as shop-1.nodes.moorline.internal.
apiVersion: moorline.dev/v1alpha1
kind: DnsBinding
metadata:
  name: each-shop
  namespace: default
spec:
  names: ["{node}.nodes.moorline.internal"]
  source:
    nodes:
      selector:
        matchLabels: {site-kind: shop}

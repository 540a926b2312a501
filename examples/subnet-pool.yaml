# Gives each shop an IPv4 /24 and an IPv6 /64 when its node joins.
# kube-controller-manager must run with --allocate-node-cidrs=false, and the label
# must be on the Node when it registers (the kubelet's --node-labels).
apiVersion: moorline.dev/v1alpha1
kind: SubnetPool
metadata:
  name: shops
spec:
  cidrs: [10.80.0.0/16, "fd00:80::/48"]
  nodeSelector:
    matchLabels: {site-kind: shop}
  exclude: [10.80.0.0/22] # never allocated
  releaseAfter: 24h # a shop that is reinstalled within a day gets its old subnets

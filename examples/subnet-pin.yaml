# Pins the subnets of the node shop-17. Apply it before that node joins.
# The subnets stay reserved while the node is absent, until you delete this lease.
apiVersion: moorline.dev/v1alpha1
kind: SubnetLease
metadata:
  name: shop-17
spec:
  subnets: [10.80.17.0/24, "fd00:80:0:17::/64"]

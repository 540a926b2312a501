# Every node with the label node-role.kubernetes.io/edge gets a local copy of its pods, of the objects
# that they refer to, and of every Service. The pods are not evicted during an outage of up to a day.
# Each of these nodes must run `moorline edge`.
apiVersion: moorline.dev/v1alpha1
kind: EdgeSync
metadata:
  name: shops
spec: {}

# Keeps on every node with the label node-role.kubernetes.io/edge a copy of its pods, of all they
# refer to, and of every Service. Its pods outlast an outage of a day. Each node runs `moorline edge`.
apiVersion: moorline.dev/v1alpha1
kind: EdgeSync
metadata:
  name: shops
spec: {}

# Gives a small subnet to every node for which no pool of a higher priority has room.
apiVersion: moorline.dev/v1alpha1
kind: SubnetPool
metadata:
  name: fallback
spec:
  cidrs: [10.81.0.0/16]
  nodeMaskSize: {ipv4: 26}
  priority: -1

# For a slow link: copies only some Services and one extra ConfigMap, and tolerates a week offline.
apiVersion: moorline.dev/v1alpha1
kind: EdgeSync
metadata:
  name: ships
spec:
  nodeSelector:
    matchLabels:
      # A kubelet cannot give itself a label with this prefix.
      node-restriction.kubernetes.io/site-kind: ship
  services:
    namespaceSelector:
      matchLabels:
        example.com/on-board: "true"
  extra:
    - apiVersion: v1
      kind: ConfigMap
      namespace: default
      name: timetable
  autonomy:
    tolerationSeconds: 604800

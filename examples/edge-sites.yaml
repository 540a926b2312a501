# Edge nodes with the same value of the site label keep each other's endpoints current while they are offline,
# and their pods can read the Kubernetes API offline. Use this in place of edge-sync.yaml.
apiVersion: moorline.dev/v1alpha1
kind: EdgeSync
metadata:
  name: sites
spec:
  site:
    # A kubelet cannot set a label under this prefix, so a stolen node cannot join another site.
    topologyKey: node-restriction.kubernetes.io/site
  inClusterAPI: true

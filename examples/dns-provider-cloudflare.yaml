# A zone at Cloudflare. The Secret is in the operator's namespace, and holds an API token with the
# permissions Zone Read and DNS Edit.
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata:
  name: cloudflare
spec:
  zones: [example.org]
  namespaceSelector: {}
  # Changes nothing yet. Review the changes with `moorline plan`, and then remove this line.
  dryRun: true
  cloudflare:
    zoneID: 023e105f4ecef8ad9ca31a8372d0c353
    tokenSecretRef: {name: cloudflare, key: token}
    # Remove this line to reach Cloudflare.
    endpoint: https://cloudflare.example.com/client/v4

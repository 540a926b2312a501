# One of external-dns's webhook providers, which runs as a sidecar in the operator's pod. The provider
# is fed by the public Ingresses and by HTTPRoutes, once the MoorlineConfig turns on external-dns's annotations.
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata:
  name: webhook
spec:
  zones: [example.net]
  namespaceSelector: {}
  # Changes nothing yet. Review the changes with `moorline plan`, and then remove this line.
  dryRun: true
  sources:
    kinds: [Ingress, HTTPRoute]
    ingressClasses: [public]
  webhook:
    url: http://localhost:8888

# Writes DNSEndpoint objects, which external-dns publishes to any of its providers.
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata:
  name: external-dns
spec:
  zones: [public.example.com]
  namespaceSelector: {}
  dnsEndpoint: {}

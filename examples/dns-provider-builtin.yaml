# Makes the built-in server answer for a zone of your own. Delegate or forward the zone to the
# Service moorline-dns.
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata:
  name: sites
spec:
  zones: [sites.example.com]
  # Bindings in every namespace may use this provider, each namespace under its own subdomain.
  namespaceSelector: {}
  allowedNames: ["*.{namespace}.sites.example.com"]
  builtin:
    nameservers: [ns1.example.com]

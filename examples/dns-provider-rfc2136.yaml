# Sends dynamic updates to BIND or Knot. The Secret is in the operator's namespace:
#   kubectl -n moorline-system create secret generic tsig --from-literal=secret=<base64 secret>
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata:
  name: corp
spec:
  zones: [corp.example.com]
  namespaceSelector: {}
  rfc2136:
    server: ns1.example.com
    tsig:
      keyName: moorline
      algorithm: hmac-sha256
      secretRef: {name: tsig, key: secret}

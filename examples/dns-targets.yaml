# Fixed addresses give A and AAAA records.
apiVersion: moorline.dev/v1alpha1
kind: DnsBinding
metadata:
  name: printer
  namespace: default
spec:
  names: [printer.moorline.internal]
  ttl: 300
  source:
    targets: [192.0.2.200, "2001:db8::200"]
---
# One host name gives a CNAME. A name may be a wildcard.
apiVersion: moorline.dev/v1alpha1
kind: DnsBinding
metadata:
  name: apps
  namespace: default
spec:
  names: ["*.apps.moorline.internal"]
  source:
    targets: [shops.moorline.internal]

# A name for the Service "web" in this namespace. For a NodePort Service, it points at the Ready nodes,
# with an SRV record for each port.
apiVersion: moorline.dev/v1alpha1
kind: DnsBinding
metadata:
  name: web
  namespace: default
spec:
  names: [web.moorline.internal]
  source:
    service:
      name: web
      addressType: ExternalThenInternal

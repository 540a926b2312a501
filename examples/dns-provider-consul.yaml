# Registers each NodePort Service that has the label consul=yes in Consul's catalog. The Secret is in
# the operator's namespace:
#   kubectl -n moorline-system create secret generic consul --from-literal=token=<ACL token>
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata:
  name: consul
spec:
  zones: [service.consul]
  namespaceSelector: {}
  consul:
    address: http://consul.example.com:8500
    tokenSecretRef: {name: consul, key: token}
    syncServices:
      selector:
        matchLabels: {consul: "yes"}
      nameTemplate: "{service}-{namespace}"

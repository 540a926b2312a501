# Sends the API server's connections to kubelets, webhooks and aggregated APIs through `moorline tunnel`.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        uds: {udsName: /etc/kubernetes/moorline/tunnel.socket}

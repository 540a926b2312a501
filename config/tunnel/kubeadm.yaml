# What to add to kubeadm's ClusterConfiguration, so that the API server uses the tunnel.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  extraArgs:
    - {name: egress-selector-config-file, value: /etc/kubernetes/moorline/egress-selector.yaml}
    # Sites share addresses, so the tunnel tells nodes apart by their names.
    - {name: kubelet-preferred-address-types, value: "Hostname,InternalIP,ExternalIP"}
  extraVolumes:
    - {name: moorline, hostPath: /etc/kubernetes/moorline, mountPath: /etc/kubernetes/moorline, pathType: Directory}

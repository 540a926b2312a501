# kube-proxy and CoreDNS for edge nodes, reading through the local API. See docs/guides/edge.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources:
  - kube-proxy.yaml
  - coredns.yaml
# Set these to the images that your cluster runs: `kubeadm config images list`.
images:
  - {name: kube-proxy, newName: registry.k8s.io/kube-proxy, newTag: v1.34.3}
  - {name: coredns, newName: registry.k8s.io/coredns/coredns, newTag: v1.12.1}

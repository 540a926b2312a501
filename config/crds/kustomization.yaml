apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - dnsbindings.yaml
  - dnsproviders.yaml
  - edgesyncs.yaml
  - moorlineconfigs.yaml
  - subnetleases.yaml
  - subnetpools.yaml

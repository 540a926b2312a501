# For the Prometheus Operator, and for Grafana's dashboard sidecar.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - monitors.yaml
  - alerts.yaml
configMapGenerator:
  - name: moorline-dashboard
    namespace: moorline-system
    files: [dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}

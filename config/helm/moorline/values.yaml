image:
  # Required: no image is published, so build one and name it here. The agents run it too.
  repository: ""
  # Empty: the chart's appVersion.
  tag: ""
  # Such as sha256:0123..., to pin the image. It wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace, for the operator and the agents.
  pullSecrets: []

replicas: 2

# The components to run. A component that is left out gets no RBAC.
controllers: [subnet, dns, edge]

network:
  # Makes Moorline the cluster's pod network: the agent is on, and the operator runs on the host's network.
  enabled: false

# More flags for `moorline operator`, such as --hub-urls=https://hub.example.com:10443.
extraArgs: []
# More environment variables for the operator, as in a pod spec.
extraEnv: []

# More containers for the operator's pod, as in a pod spec, such as one of external-dns's webhook providers.
sidecars: []
# Volumes for the sidecars, as in a pod spec.
extraVolumes: []

# Merged into the operator pod's defaults.
resources: {}
nodeSelector: {}
podAnnotations: {}
podLabels: {}
# Each of nodeAffinity, podAffinity and podAntiAffinity replaces the default of that name. The default nodeAffinity
# keeps the operator off edge nodes, so repeat that in your own.
affinity: {}
# The operator's priority class. Empty: none.
priorityClassName: system-cluster-critical
# Added to the operator pod's default tolerations.
tolerations: []

serviceAccount:
  # Annotations for the operator's service account, such as an IAM role for Route 53.
  annotations: {}

crds:
  install: true
  # Leaves the CRDs, and so every resource, in place when the release is uninstalled.
  keep: true

monitoring:
  # A ServiceMonitor, a PodMonitor and alert rules for the Prometheus Operator, and a Grafana dashboard.
  enabled: false
  # Labels by which your Prometheus selects the monitors and rules.
  labels: {}

# Without the Prometheus Operator, use what is under spec as a rule file.
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: moorline
  namespace: moorline-system
spec:
  groups:
    - name: moorline
      rules:
        - alert: MoorlinePoolFilling
          expr: |
            max by (pool, family) (moorline_pool_subnets{state="allocated"})
              / max by (pool, family) (moorline_pool_subnets{state="capacity"}) >= 0.9
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The SubnetPool {{ $labels.pool }} is nearly out of {{ $labels.family }} subnets. Add a range to spec.cidrs."
        - alert: MoorlineProviderFailing
          expr: max by (provider) (moorline_dns_provider_up) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "The DnsProvider {{ $labels.provider }} takes no changes. `moorline status` says why."
        - alert: MoorlineEdgeNodeLagging
          expr: |
            max by (edgesync) (moorline_edge_nodes{state="selected"})
              - max by (edgesync) (moorline_edge_nodes{state="in_sync"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} of the nodes of the EdgeSync {{ $labels.edgesync }} are not current. `moorline status` names them."
        - alert: MoorlineClaimExpired
          expr: max(moorline_subnet_leases{state="expired"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} of the agents have stopped renewing their claims. `moorline status` names them."
        - alert: MoorlineNoLeader
          expr: absent(moorline_leader == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No replica of the operator leads, so nothing follows changes. Look at its pods.

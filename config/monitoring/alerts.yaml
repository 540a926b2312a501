# Without the Prometheus Operator, use the content of spec as a rule file.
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
            summary: "The DnsProvider {{ $labels.provider }} is not accepting changes. `moorline status` says why."
        - alert: MoorlineEdgeNodeLagging
          expr: |
            max by (edgesync) (moorline_edge_nodes{state="selected"})
              - max by (edgesync) (moorline_edge_nodes{state="in_sync"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} of the nodes of the EdgeSync {{ $labels.edgesync }} are not in sync. `moorline status` names them."
        - alert: MoorlineEdgeNodeOutOfSync
          expr: max by (node) (moorline_edge_node_out_of_sync) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The edge node {{ $labels.node }} is out of sync. `moorline status {{ $labels.node }}` says why."
        - alert: MoorlineNodeNotConnected
          expr: max by (node) (moorline_node_unconnected) == 1
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "The pod network of {{ $labels.node }} is not connected. `moorline status {{ $labels.node }}` says why."
        - alert: MoorlineSubnetLeaseNotReady
          expr: max(moorline_subnet_leases{state="not_ready"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} of the SubnetLeases are not Ready. `moorline status` names them."
        - alert: MoorlineBindingFailing
          expr: sum by (binding_namespace) (max by (binding_namespace, reason) (moorline_dns_bindings_failed)) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} of the DnsBindings in {{ $labels.binding_namespace }} are not Ready. `moorline status --tenant {{ $labels.binding_namespace }}` says why."
        - alert: MoorlineClaimExpired
          expr: max(moorline_subnet_leases{state="expired"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} of the agents have stopped renewing their subnet claims. `moorline status` names them."
        - alert: MoorlineNoLeader
          expr: absent(moorline_leader == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The operator has no leader, so nothing is being reconciled. Check the operator's pods.

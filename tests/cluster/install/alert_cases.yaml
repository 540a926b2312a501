rule_files: [rules.yaml]
tests:
  # Each fault begins after 30 minutes, beside a healthy twin.
  - interval: 1m
    input_series:
      - {series: 'moorline_pool_subnets{pool="shops",family="ipv4",state="capacity"}', values: 100x60}
      - {series: 'moorline_pool_subnets{pool="shops",family="ipv4",state="allocated"}', values: 89x29 90x30}
      - {series: 'moorline_pool_subnets{pool="shops",family="ipv6",state="capacity"}', values: 65536x60}
      - {series: 'moorline_pool_subnets{pool="shops",family="ipv6",state="allocated"}', values: 90x60}
      - {series: 'moorline_dns_provider_up{provider="corp"}', values: 1x29 0x30}
      - {series: 'moorline_dns_provider_up{provider="blip"}', values: 1x20 0 0 1x37}
      - {series: 'moorline_edge_nodes{edgesync="shops",state="selected"}', values: 120x60}
      - {series: 'moorline_edge_nodes{edgesync="shops",state="in_sync"}', values: 120x29 118x30}
      - {series: 'moorline_subnet_leases{state="expired"}', values: 0x29 3x30}
      - {series: 'moorline_subnet_leases{state="ready"}', values: 120x60}
      - {series: 'moorline_subnet_leases{state="not_ready"}', values: 0x29 2x30}
      # These series exist only while there is a problem. An alert must outlast a change of reason.
      - {series: 'moorline_edge_node_out_of_sync{node="shop-1",reason="Behind"}', values: _x30 1x9 stale}
      - {series: 'moorline_edge_node_out_of_sync{node="shop-1",reason="LinkLost"}', values: _x40 1x20}
      - {series: 'moorline_node_unconnected{node="a",reason="AgentDown"}', values: _x30 1x30}
      - {series: 'moorline_node_unconnected{node="rebooted",reason="AgentDown"}', values: _x20 1 1 stale}
      - {series: 'moorline_dns_bindings_failed{binding_namespace="shop",reason="Conflict"}', values: _x30 2x30}
      - {series: 'moorline_dns_bindings_failed{binding_namespace="shop",reason="NoProvider"}', values: _x30 1x30}
      - {series: 'moorline_leader{pod="a"}', values: 1x29 0x30}
      - {series: 'moorline_leader{pod="b"}', values: 0x60}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[34m])', eval_time: 34m, exp_samples: []}
    alert_rule_test:
      - alertname: MoorlinePoolFilling
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, pool: shops, family: ipv4}
            exp_annotations: {summary: The SubnetPool shops is nearly out of ipv4 subnets. Add a range to spec.cidrs.}
      - alertname: MoorlineProviderFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, provider: corp}
            exp_annotations: {summary: The DnsProvider corp is not accepting changes. `moorline status` says why.}
      - alertname: MoorlineEdgeNodeLagging
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, edgesync: shops}
            exp_annotations: {summary: 2 of the nodes of the EdgeSync shops are not in sync. `moorline status` names them.}
      - alertname: MoorlineEdgeNodeOutOfSync
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, node: shop-1}
            exp_annotations: {summary: The edge node shop-1 is out of sync. `moorline status shop-1` says why.}
      - alertname: MoorlineNodeNotConnected
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations: {summary: The pod network of a is not connected. `moorline status a` says why.}
      - alertname: MoorlineSubnetLeaseNotReady
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 2 of the SubnetLeases are not Ready. `moorline status` names them.}
      - alertname: MoorlineBindingFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, binding_namespace: shop}
            exp_annotations: {summary: 3 of the DnsBindings in shop are not Ready. `moorline status --tenant shop` says why.}
      - alertname: MoorlineClaimExpired
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 3 of the agents have stopped renewing their subnet claims. `moorline status` names them.}
      - alertname: MoorlineNoLeader
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The operator has no leader, so nothing is being reconciled. Check the operator's pods."}

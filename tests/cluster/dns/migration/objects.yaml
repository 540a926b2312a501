# The objects that both external-dns and Moorline are given. The test spells out the prefix ED/ of the annotations.

# Nodes: one is cordoned, and one lists a link-local address.
- kind: Node
  metadata: {name: n1}
  status:
    conditions: [{type: Ready, status: "True"}]
    addresses: [{type: InternalIP, address: 10.1.0.1}, {type: ExternalIP, address: 203.0.113.101}]
- kind: Node
  metadata: {name: n2}
  status:
    conditions: [{type: Ready, status: "True"}]
    addresses:
      - {type: InternalIP, address: 10.1.0.2}
      - {type: InternalIP, address: "fe80::2"}
      - {type: ExternalIP, address: 203.0.113.102}
- kind: Node
  metadata: {name: cordoned}
  spec: {unschedulable: true}
  status:
    conditions: [{type: Ready, status: "True"}]
    addresses: [{type: InternalIP, address: 10.1.0.3}, {type: ExternalIP, address: 203.0.113.103}]
- kind: Node
  metadata: {name: down}
  status:
    conditions: [{type: Ready, status: "False"}]
    addresses: [{type: InternalIP, address: 10.1.0.4}]

# Services. The public zone takes those with the label public, and the inside zone those with the annotation view.
- kind: Service
  metadata:
    name: lb
    labels: {public: "yes"}
    annotations:
      view: inside
      ED/hostname: "lb.example.com, lb2.example.com., lb.example.org"
      ED/internal-hostname: "lb-internal.example.com"
      ED/ttl: "2m"
  spec: {type: LoadBalancer, ports: [{port: 80}], clusterIP: 10.96.0.200}
  status: {loadBalancer: {ingress: [{ip: "203.0.113.1"}, {ip: "2001:db8::1"}]}}
- kind: Service
  metadata:
    name: lb-host
    labels: {public: "yes"}
    annotations:
      ED/hostname: "host.example.com"
  spec: {type: LoadBalancer, ports: [{port: 80}]}
  status: {loadBalancer: {ingress: [{hostname: "lb.example.net"}]}}
- kind: Service
  metadata:
    name: lb-pending
    labels: {public: "yes"}
    annotations:
      view: inside
      ED/hostname: "pending.example.com"
  spec: {type: LoadBalancer, ports: [{port: 80}]}
- kind: Service
  metadata:
    name: lb-pooled-1
    labels: {public: "yes"}
    annotations:
      ED/hostname: "pooled.example.com"
  spec: {type: LoadBalancer, ports: [{port: 80}]}
  status: {loadBalancer: {ingress: [{ip: "203.0.113.2"}]}}
- kind: Service
  metadata:
    name: lb-pooled-2
    labels: {public: "yes"}
    annotations:
      ED/hostname: "pooled.example.com"
  spec: {type: LoadBalancer, ports: [{port: 80}]}
  status: {loadBalancer: {ingress: [{ip: "203.0.113.3"}]}}
- kind: Service
  metadata:
    name: lb-external-ips
    labels: {public: "yes"}
    annotations:
      ED/hostname: "external-ips.example.com"
  spec: {type: LoadBalancer, ports: [{port: 80}], externalIPs: [203.0.113.4]}
  status: {loadBalancer: {ingress: [{ip: "203.0.113.5"}]}}
- kind: Service
  metadata:
    name: lb-target
    labels: {public: "yes"}
    annotations:
      ED/hostname: "*.target.example.com"
      ED/target: "203.0.113.6,203.0.113.7"
      ED/aws-weight: "5"
  spec: {type: LoadBalancer, ports: [{port: 80}]}
  status: {loadBalancer: {ingress: [{ip: "203.0.113.5"}]}}
- kind: Service
  metadata:
    name: lb-foreign
    labels: {public: "yes"}
    annotations:
      view: inside
      ED/hostname: "foreign.example.com"
      ED/controller: "other"
  spec: {type: LoadBalancer, ports: [{port: 80}]}
  status: {loadBalancer: {ingress: [{ip: "203.0.113.5"}]}}
- kind: Service
  metadata:
    name: lb-unselected
    labels: {public: "no"}
    annotations:
      ED/hostname: "unselected.example.com"
  spec: {type: LoadBalancer, ports: [{port: 80}]}
  status: {loadBalancer: {ingress: [{ip: "203.0.113.5"}]}}
- kind: Service
  metadata:
    name: cluster-ip
    labels: {public: "yes"}
    annotations:
      view: inside
      ED/hostname: "cluster-ip.example.com"
  spec: {ports: [{port: 80}], clusterIP: 10.96.0.201}
- kind: Service
  metadata:
    name: external-name
    labels: {public: "no"}
    annotations:
      view: inside
      ED/hostname: "external-name.example.com"
  spec: {type: ExternalName, externalName: db.example.net}
- kind: Service
  metadata:
    name: node-port
    labels: {public: "yes"}
    annotations:
      ED/hostname: "node-port.example.com"
      ED/internal-hostname: "node-port-internal.example.com"
  spec: {type: NodePort, ports: [{name: http, port: 80, nodePort: 30080}]}
- kind: Service
  metadata:
    name: node-port-private
    labels: {public: "no"}
    annotations:
      view: inside
      ED/hostname: "private.example.com"
      ED/access: "private"
  spec: {type: NodePort, ports: [{name: http, port: 80, nodePort: 30081}]}
- kind: Service
  metadata:
    name: db
    labels: {public: "no"}
    annotations:
      view: inside
      ED/hostname: "db.example.com"
  spec: {clusterIP: None, selector: {app: db}, ports: [{port: 5432}]}
- kind: Service
  metadata:
    name: broker
    labels: {public: "yes"}
    annotations:
      ED/hostname: "broker.example.com"
      ED/endpoints-type: "NodeExternalIP"
  spec: {clusterIP: None, selector: {app: db}, ports: [{port: 9092}]}

# The members of the two headless Services.
- kind: Pod
  metadata: {name: db-0, labels: {app: db}}
  spec: {hostname: db-0, nodeName: n1, containers: [{name: db, image: none}]}
- kind: Pod
  metadata: {name: db-1, labels: {app: db}}
  spec: {hostname: db-1, nodeName: n2, containers: [{name: db, image: none}]}
- kind: Pod
  metadata: {name: db-2, labels: {app: db}}
  spec: {hostname: db-2, nodeName: n2, containers: [{name: db, image: none}]}
- kind: EndpointSlice
  metadata: {name: db-1, labels: {kubernetes.io/service-name: db}}
  addressType: IPv4
  endpoints:
    - addresses: [10.2.0.10]
      hostname: db-0
      nodeName: n1
      targetRef: {kind: Pod, name: db-0}
    - addresses: [10.2.0.11]
      hostname: db-1
      nodeName: n2
      targetRef: {kind: Pod, name: db-1}
    - addresses: [10.2.0.12]
      hostname: db-2
      nodeName: n2
      targetRef: {kind: Pod, name: db-2}
      conditions: {ready: false}
- kind: EndpointSlice
  metadata: {name: broker-1, labels: {kubernetes.io/service-name: broker}}
  addressType: IPv4
  endpoints:
    - addresses: [10.2.0.10]
      hostname: db-0
      nodeName: n1
      targetRef: {kind: Pod, name: db-0}
    - addresses: [10.2.0.11]
      hostname: db-1
      nodeName: n2
      targetRef: {kind: Pod, name: db-1}
    - addresses: [10.2.0.12]
      hostname: db-2
      nodeName: n2
      targetRef: {kind: Pod, name: db-2}
      conditions: {ready: false}

# Ingresses. Each zone takes one class.
- kind: Ingress
  metadata:
    name: www-public
    labels: {public: "yes"}
    annotations: {view: inside}
  spec:
    ingressClassName: public
    rules: [{host: www.example.com}, {host: www.example.org}]
    tls: [{hosts: ["*.tls.example.com"]}]
  status: {loadBalancer: {ingress: [{ip: "203.0.113.10"}]}}
- kind: Ingress
  metadata:
    name: www-internal
    labels: {public: "yes"}
    annotations: {view: inside}
  spec:
    ingressClassName: internal
    rules: [{host: www.example.com}, {host: admin.example.com}]
  status: {loadBalancer: {ingress: [{ip: "10.0.0.10"}]}}
- kind: Ingress
  metadata:
    name: shop
    namespace: shop
    labels: {public: "yes"}
    annotations: {view: inside}
  spec:
    ingressClassName: public
    rules: [{host: shop.example.com}]
    tls: [{hosts: ["*.tls.example.com"]}]
  status: {loadBalancer: {ingress: [{ip: "203.0.113.10"}]}}
- kind: Ingress
  metadata:
    name: old-style
    labels: {public: "yes"}
    annotations:
      kubernetes.io/ingress.class: public
      ED/hostname: annotated.example.com
      ED/ingress-hostname-source: annotation-only
  spec:
    rules: [{host: left-out.example.com}]
  status: {loadBalancer: {ingress: [{ip: "203.0.113.10"}]}}
- kind: Ingress
  metadata:
    name: no-class
    labels: {public: "yes"}
    annotations: {view: inside}
  spec:
    rules: [{host: no-class.example.com}]
  status: {loadBalancer: {ingress: [{ip: "203.0.113.11"}]}}
- kind: Ingress
  metadata:
    name: elsewhere
    labels: {public: "yes"}
    annotations: {view: inside}
  spec:
    ingressClassName: public
    rules: [{host: elsewhere.example.org}]
  status: {loadBalancer: {ingress: [{ip: "203.0.113.10"}]}}

# Routes, for the public zone.
- kind: Gateway
  metadata: {name: edge}
  spec:
    gatewayClassName: envoy
    listeners:
      - {name: wild, port: 80, protocol: HTTP, hostname: "*.gw.example.com", allowedRoutes: {namespaces: {from: All}}}
      - {name: exact, port: 8080, protocol: HTTP, hostname: exact.example.com}
      - {name: tls, port: 443, protocol: TLS, hostname: "*.sni.example.com", tls: {mode: Passthrough}}
  status: {addresses: [{type: IPAddress, value: 203.0.113.20}]}
- kind: Gateway
  metadata: {name: behind-cdn, annotations: {ED/target: cdn.example.net}}
  spec: {gatewayClassName: envoy, listeners: [{name: any, port: 80, protocol: HTTP}]}
  status: {addresses: [{type: IPAddress, value: 203.0.113.21}]}
- kind: HTTPRoute
  metadata: {name: narrowed, labels: {public: "yes"}}
  spec:
    hostnames: [a.gw.example.com, b.c.gw.example.com, gw.example.com, other.example.com]
    parentRefs: [{name: edge}]
  status: {parents: [{parentRef: {name: edge}, ACCEPTED}]}
- kind: HTTPRoute
  metadata: {name: wider, labels: {public: "yes"}}
  spec:
    hostnames: ["*.example.com"]
    parentRefs: [{name: edge, sectionName: wild}]
  status: {parents: [{parentRef: {name: edge, sectionName: wild}, ACCEPTED}]}
- kind: HTTPRoute
  metadata: {name: nameless, labels: {public: "yes"}}
  spec:
    parentRefs: [{name: edge, port: 8080}]
  status: {parents: [{parentRef: {name: edge, port: 8080}, ACCEPTED}]}
- kind: HTTPRoute
  metadata: {name: refused, labels: {public: "yes"}}
  spec:
    hostnames: [refused.gw.example.com]
    parentRefs: [{name: edge}]
  status: {parents: [{parentRef: {name: edge}, REFUSED}]}
- kind: HTTPRoute
  metadata: {name: tenant, namespace: shop, labels: {public: "yes"}}
  spec:
    hostnames: [tenant.gw.example.com, exact.example.com]
    parentRefs: [{name: edge, namespace: default}]
  status: {parents: [{parentRef: {name: edge, namespace: default}, ACCEPTED}]}
- kind: HTTPRoute
  metadata: {name: cdn, labels: {public: "yes"}, annotations: {ED/hostname: cdn2.example.com, ED/ttl: "90"}}
  spec:
    hostnames: [cdn.example.com]
    parentRefs: [{name: behind-cdn}]
  status: {parents: [{parentRef: {name: behind-cdn}, ACCEPTED}]}
- kind: GRPCRoute
  metadata: {name: grpc, labels: {public: "yes"}}
  spec:
    hostnames: [grpc.gw.example.com, grpc.sni.example.com]
    parentRefs: [{name: edge}]
  status: {parents: [{parentRef: {name: edge}, ACCEPTED}]}
- kind: TLSRoute
  metadata: {name: tls, labels: {public: "yes"}}
  spec:
    hostnames: [db.sni.example.com, tls.gw.example.com]
    parentRefs: [{name: edge}]
    rules: [{backendRefs: [{name: db, port: 5432}]}]
  status: {parents: [{parentRef: {name: edge}, ACCEPTED}]}

# Records that were written by hand.
- kind: DNSEndpoint
  metadata: {name: by-hand, labels: {public: "yes"}}
  spec:
    endpoints:
      - {dnsName: hand.example.com, recordType: A, recordTTL: 180, targets: [203.0.113.30, 203.0.113.31]}
      - {dnsName: hand.example.com, recordType: AAAA, recordTTL: 180, targets: ["2001:db8::30"]}
      - {dnsName: hand-alias.example.com, recordType: CNAME, targets: [hand.example.com]}

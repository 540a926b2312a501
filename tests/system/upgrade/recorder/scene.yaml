# What the recorder asks of a release: every kind, most fields, and some objects that cannot become Ready.
# The providers corp, consul and aws get their servers' addresses from the recorder.
apiVersion: moorline.dev/v1alpha1
kind: MoorlineConfig
metadata: {name: default}
spec:
  network:
    agent:
      enabled: true
      nodeSelector: {matchExpressions: [{key: no-agent, operator: DoesNotExist}]}
      iface: eth0
      cniConfDir: /etc/cni/net.d
      cniBinDir: /opt/cni/bin
      tolerations: [{key: site, operator: Equal, value: shop, effect: NoExecute, tolerationSeconds: 60}]
      resources: {requests: {cpu: 20m}, limits: {memory: 128Mi}}
      imagePullSecrets: [{name: pull}]
    backend: vxlan
    vni: 7
    port: 4789
    directRouting: false
    mtu: 1450
    masquerade: true
    clusterCIDRs: [10.244.0.0/16]
    nonMasqueradeCIDRs: [198.51.100.0/24]
    leaseDuration: 12h
  dns: {zone: cluster.test, annotations: [kops, external-dns], serviceType: NodePort}
  edge: {hubURLs: ["https://hub.example.com:10443"], serviceType: ClusterIP}
---
apiVersion: moorline.dev/v1alpha1
kind: SubnetPool
metadata: {name: shops}
spec:
  cidrs: [10.80.0.0/16, "fd00:80::/48"]
  nodeMaskSize: {ipv4: 24, ipv6: 64}
  nodeSelector: {matchLabels: {site: shop}}
  priority: 10
  exclude: [10.80.0.0/23]
  releaseAfter: 24h
---
apiVersion: moorline.dev/v1alpha1
kind: SubnetPool
metadata: {name: spare}
spec: {cidrs: [10.90.0.0/16], nodeSelector: {matchLabels: {site: spare}}, disabled: true}
---
apiVersion: moorline.dev/v1alpha1
kind: SubnetLease
metadata: {name: pinned}
spec: {subnets: [10.80.200.0/24]}
---
apiVersion: moorline.dev/v1alpha1
kind: EdgeSync
metadata: {name: shops}
spec:
  services:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: default}}
    selector: {matchLabels: {edge: "yes"}}
    backendPods: true
  extra:
    - {apiVersion: v1, kind: ConfigMap, namespace: default, name: prices}
    - {apiVersion: v1, kind: ConfigMap, namespace: default, selector: {matchLabels: {edge: "yes"}}}
  autonomy: {tolerationSeconds: 7200}
---
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata: {name: own}
spec:
  zones: [shops.test]
  namespaceSelector: {}
  allowedNames: ["*.shops.test", "*.nodes.shops.test"]
  builtin: {nameservers: [ns.example.net], allowTransfer: [127.0.0.0/8, 192.0.2.0/24]}
---
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata: {name: trial}
spec: {zones: [trial.test], namespaceSelector: {}, dryRun: true, builtin: {}}
---
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata: {name: endpoints}
spec: {zones: [example.org], namespaceSelector: {}, deletionPolicy: Retain, dnsEndpoint: {srvFinalDot: false}}
---
apiVersion: moorline.dev/v1alpha1
kind: DnsProvider
metadata: {name: keyless}
spec:
  zones: [keyless.test]
  namespaceSelector: {}
  rfc2136: {server: "127.0.0.1:1", tsig: {keyName: moorline, secretRef: {name: absent, key: secret}}}
---
apiVersion: v1
kind: List
items:
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: nodes}
    spec:
      names: [all.shops.test, "{node}.nodes.shops.test"]
      ttl: 10
      maxAddresses: 50
      whenNoneReady: Withdraw
      source: {nodes: {selector: {matchLabels: {site: shop}}, addressType: ExternalThenInternal, readyOnly: true}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: web}
    spec:
      names: [example.com, Web.Example.com., "*.apps.example.com"]
      provider: corp
      source: {targets: [192.0.2.80, 192.0.2.81, "2001:db8::80"]}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: cname}
    spec: {names: [lb.example.com], provider: corp, source: {targets: [lb.example.net]}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: till}
    spec:
      names: [till.example.com]
      provider: corp
      source: {service: {name: till, nodeSelector: {matchLabels: {site: shop}}, addressType: Internal}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: frozen}
    spec: {names: [frozen.example.com], provider: corp, shared: true, source: {alias: node/shop-1/internal}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: tagged}
    spec: {names: [tagged.service.consul], tags: [v1, shop], source: {service: {name: till}}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: cloud}
    spec: {names: [cloud.example.com, "*.cloud.example.com"], provider: aws, source: {targets: [192.0.2.90, 192.0.2.91]}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: delegated}
    spec: {names: [till.example.org], source: {service: {name: till}}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: bad-taken}
    spec: {names: [theirs.example.com], provider: corp, source: {targets: [192.0.2.1]}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: bad-zone}
    spec: {names: [web.nowhere.test], source: {targets: [192.0.2.1]}}
  - apiVersion: moorline.dev/v1alpha1
    kind: DnsBinding
    metadata: {name: bad-dry-run}
    spec: {names: [web.trial.test], source: {targets: [192.0.2.1]}}
---
apiVersion: v1
kind: Service
metadata:
  name: till
  labels: {edge: "yes"}
  annotations: {external-dns.alpha.kubernetes.io/hostname: till.shops.test}
spec:
  type: NodePort
  selector: {app: till}
  ports: [{name: http, port: 80, targetPort: 8080, nodePort: 30080}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: till, labels: {kubernetes.io/service-name: till}}
addressType: IPv4
ports: [{name: http, port: 8080}]
endpoints:
  - addresses: [10.80.2.5]
    conditions: {ready: true, serving: true, terminating: false}
    nodeName: shop-1
    targetRef: {kind: Pod, namespace: default, name: till}
---
apiVersion: v1
kind: Secret
metadata: {name: safe}
stringData: {code: only for tests}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: prices}
data: {tea: "1"}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: passing, labels: {edge: "yes"}}
---
apiVersion: v1
kind: Pod
metadata: {name: till, labels: {app: till}}
spec:
  nodeName: shop-1
  containers: [{name: main, image: example.com/till}]
  volumes: [{name: safe, secret: {secretName: safe}}]

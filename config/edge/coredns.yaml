# A DNS server on each edge node. Set the kubelet's clusterDNS to this Service's address.
apiVersion: v1
kind: Service
metadata:
  name: edge-dns
  # A Service with this label is copied to every edge node, whatever the EdgeSync selects.
  labels: {k8s-app: kube-dns}
spec:
  clusterIP: 10.96.0.11
  internalTrafficPolicy: Local
  selector: {k8s-app: edge-dns}
  ports:
    - {name: dns, port: 53, targetPort: 10053, protocol: UDP}
    - {name: dns-tcp, port: 53, targetPort: 10053, protocol: TCP}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: edge-dns
data:
  Corefile: |
    .:10053 {
        errors
        ready 127.0.0.1:10181
        # It listens on the node's own addresses. Narrow this to your pod and node ranges.
        acl {
            allow net 10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 fc00::/7
            block
        }
        kubernetes cluster.local in-addr.arpa ip6.arpa {
            kubeconfig /etc/moorline/reader.kubeconfig moorline-edge
            pods insecure
            # A cached address could outlive its pod, and by then be another pod's.
            ttl 1
            fallthrough in-addr.arpa ip6.arpa
        }
        forward . /etc/resolv.conf
        cache 30 {
            success 9984 30 0
            denial 9984 30 0
        }
        reload
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edge-dns
spec:
  selector:
    matchLabels: {k8s-app: edge-dns}
  template:
    metadata:
      labels: {k8s-app: edge-dns}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/edge, operator: Exists}]
      tolerations: [{operator: Exists}]
      priorityClassName: system-node-critical
      # The local API listens on the node's loopback.
      hostNetwork: true
      dnsPolicy: Default
      automountServiceAccountToken: false
      containers:
        - name: coredns
          image: coredns
          imagePullPolicy: IfNotPresent
          args: [-conf, /etc/coredns/Corefile]
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 10181, path: /ready}
            periodSeconds: 2
          resources:
            requests: {cpu: 10m, memory: 70Mi}
          securityContext:
            # Only root can read the kubeconfig.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # The image's binary carries this capability, and does not start without it.
            capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}
          volumeMounts:
            - {name: config, mountPath: /etc/coredns, readOnly: true}
            - {name: kubeconfig, mountPath: /etc/moorline/reader.kubeconfig, readOnly: true}
      volumes:
        - name: config
          configMap: {name: edge-dns}
        - name: kubeconfig
          hostPath: {path: /var/lib/moorline/edge/reader.kubeconfig, type: File}

apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edge-kube-proxy
spec:
  selector:
    matchLabels: {k8s-app: edge-kube-proxy}
  template:
    metadata:
      labels: {k8s-app: edge-kube-proxy}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/edge, operator: Exists}]
      tolerations: [{operator: Exists}]
      priorityClassName: system-node-critical
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: kube-proxy
          image: kube-proxy
          imagePullPolicy: IfNotPresent
          command:
            - /usr/local/bin/kube-proxy
            - --kubeconfig=/etc/moorline/reader.kubeconfig
            - --hostname-override=$(NODE_NAME)
            - --proxy-mode=nftables
            - --detect-local-mode=NodeCIDR
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: kubeconfig, mountPath: /etc/moorline/reader.kubeconfig, readOnly: true}
      volumes:
        - name: kubeconfig
          hostPath: {path: /var/lib/moorline/edge/reader.kubeconfig, type: File}

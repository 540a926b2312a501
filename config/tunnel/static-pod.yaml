# A static pod for each control plane node. It must not be a DaemonSet: creating that pod could need a webhook, which
# the API server reaches only through this pod.
apiVersion: v1
kind: Pod
metadata:
  name: moorline-tunnel
  namespace: kube-system
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  containers:
    - name: tunnel
      # Use the image that the operator runs.
      image: localhost/moorline:0.2.0
      args:
        - tunnel
        - --socket=/etc/kubernetes/moorline/tunnel.socket
        - --kubeconfig=/etc/kubernetes/moorline/tunnel.kubeconfig
      resources:
        requests: {cpu: 10m, memory: 32Mi}
      securityContext:
        # Only root can read the key, and the API server opens the socket as root.
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: socket, mountPath: /etc/kubernetes/moorline}
        - {name: ca, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
        - {name: certificate, mountPath: /etc/kubernetes/pki/apiserver-kubelet-client.crt, readOnly: true}
        - {name: key, mountPath: /etc/kubernetes/pki/apiserver-kubelet-client.key, readOnly: true}
  volumes:
    - {name: socket, hostPath: {path: /etc/kubernetes/moorline, type: Directory}}
    - {name: ca, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
    - {name: certificate, hostPath: {path: /etc/kubernetes/pki/apiserver-kubelet-client.crt, type: File}}
    - {name: key, hostPath: {path: /etc/kubernetes/pki/apiserver-kubelet-client.key, type: File}}

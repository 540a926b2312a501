# What `moorline tunnel` needs. It runs as the user with which kubeadm's API server calls kubelets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorline-tunnel
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorline-tunnel
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorline-tunnel}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: kube-apiserver-kubelet-client}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorline-tunnel
  namespace: moorline-system
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [moorline-hub], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorline-tunnel
  namespace: moorline-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moorline-tunnel}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: kube-apiserver-kubelet-client}

apiVersion: v1
kind: Namespace
metadata: {name: moorline-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: moorline-operator, namespace: moorline-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: moorline-agent, namespace: moorline-system}

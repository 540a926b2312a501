# Scrapes every replica of the operator, and every agent.
---
apiVersion: v1
kind: Service
metadata:
  name: moorline-metrics
  namespace: moorline-system
  labels: {app.kubernetes.io/name: moorline, app.kubernetes.io/component: metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: moorline, app.kubernetes.io/component: operator}
  ports:
    - {name: metrics, port: 10480, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: moorline-operator
  namespace: moorline-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: moorline, app.kubernetes.io/component: metrics}
  endpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: moorline-agent
  namespace: moorline-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: moorline, app.kubernetes.io/component: agent}
  podMetricsEndpoints:
    - port: metrics

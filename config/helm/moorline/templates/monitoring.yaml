{{- if .Values.monitoring.enabled }}
{{- include "moorline.fileWithMetadata" (list . "files/monitoring/monitors.yaml" (dict "labels" .Values.monitoring.labels)) }}
{{- include "moorline.fileWithMetadata" (list . "files/monitoring/alerts.yaml" (dict "labels" .Values.monitoring.labels)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: moorline-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {grafana_dashboard: "1"}
data:
  dashboard.json: {{ .Files.Get "files/monitoring/dashboard.json" | quote }}
{{- end }}

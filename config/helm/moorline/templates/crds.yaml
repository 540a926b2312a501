{{- /* The CRDs are templates, because Helm never upgrades what is in a chart's crds/ directory. */}}
{{- if .Values.crds.install }}
{{- $keep := ternary (dict "annotations" (dict "helm.sh/resource-policy" "keep")) dict .Values.crds.keep }}
{{- include "moorline.fileWithMetadata" (list . "files/crds.yaml" $keep) }}
{{- end }}

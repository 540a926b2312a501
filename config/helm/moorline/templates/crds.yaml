{{- /* Templates, not crds/, which Helm would never upgrade. */}}
{{- if .Values.crds.install }}
{{- $keep := ternary (dict "annotations" (dict "helm.sh/resource-policy" "keep")) dict .Values.crds.keep }}
{{- include "moorline.fileWithMetadata" (list . "files/crds.yaml" $keep) }}
{{- end }}

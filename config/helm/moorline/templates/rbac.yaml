{{- $roleFiles := concat (list "core" "users") .Values.controllers }}
{{- if has "subnet" .Values.controllers }}
{{- $roleFiles = append $roleFiles "agent" }}
{{- end }}
{{- range $roleFiles }}
{{ include "moorline.file" (list $ (printf "files/rbac/%s.yaml" .)) }}
{{- end }}
{{- include "moorline.fileWithMetadata" (list . "files/companions.yaml" (dict "annotations" .Values.serviceAccount.annotations) "moorline-operator") }}

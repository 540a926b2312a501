{{- if and .Values.network.enabled (not (has "subnet" .Values.controllers)) }}
{{- fail "network.enabled needs the subnet controllers: add subnet to controllers" }}
{{- end }}
{{- $source := ternary "files/operator-network.yaml" "files/operator.yaml" .Values.network.enabled }}
{{- $deployment := include "moorline.file" (list . $source) | fromYaml }}
{{- $pod := $deployment.spec.template.spec }}
{{- $container := first $pod.containers }}

{{- $repository := required "no image is published: build one with `make image`, and name it with --set image.repository=..." .Values.image.repository }}
{{- $image := printf "%s:%v" $repository (default .Chart.AppVersion .Values.image.tag) }}
{{- with .Values.image.digest }}
{{- $image = printf "%s@%s" $image . }}
{{- end }}
{{- $_ := set $container "image" $image }}
{{- $_ = set $container "imagePullPolicy" .Values.image.pullPolicy }}
{{- $args := append $container.args (printf "--controllers=%s" (join "," .Values.controllers)) }}
{{- with .Values.image.pullSecrets }}
{{- $args = append $args (printf "--agent-image-pull-secrets=%s" (join "," .)) }}
{{- $secrets := list }}
{{- range . }}
{{- $secrets = append $secrets (dict "name" .) }}
{{- end }}
{{- $_ = set $pod "imagePullSecrets" $secrets }}
{{- end }}
{{- $_ = set $container "args" (concat $args .Values.extraArgs) }}
{{- $_ = set $container "env" (concat $container.env .Values.extraEnv) }}
{{- $_ = mergeOverwrite $container.resources .Values.resources }}
{{- $_ = mergeOverwrite $pod.nodeSelector .Values.nodeSelector }}
{{- $_ = set $pod "tolerations" (concat $pod.tolerations .Values.tolerations) }}
{{- $containers := list $container }}
{{- range .Values.sidecars }}
{{- /* The namespace's Pod Security level applies to a sidecar too, so it gets the operator's defaults. */}}
{{- $containers = append $containers (mergeOverwrite (dict "securityContext" (deepCopy $container.securityContext)) .) }}
{{- end }}
{{- $_ = set $pod "containers" $containers }}
{{- with .Values.extraVolumes }}
{{- $_ = set $pod "volumes" (concat (default list $pod.volumes) .) }}
{{- end }}
{{- with .Values.podAnnotations }}
{{- $_ = set $deployment.spec.template.metadata "annotations" . }}
{{- end }}
{{- /* The selector's own labels win. */}}
{{- $_ = merge $deployment.spec.template.metadata.labels (default dict .Values.podLabels) }}
{{- range $kind, $affinity := .Values.affinity }}
{{- $_ = set $pod.affinity $kind $affinity }}
{{- end }}
{{- /* With --reuse-values, a release from an earlier chart lacks this key, and keeps the default. */}}
{{- if hasKey .Values "priorityClassName" }}
{{- $_ = set $pod "priorityClassName" .Values.priorityClassName }}
{{- end }}
{{- $_ = set $deployment.spec "replicas" .Values.replicas }}
{{- toYaml $deployment }}

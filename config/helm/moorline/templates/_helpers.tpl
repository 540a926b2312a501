{{/* Renders a generated file from files/ in the release's namespace. Takes the root context and a path. */}}
{{- define "moorline.file" -}}
{{- $root := index . 0 -}}
{{- $root.Files.Get (index . 1) | replace "namespace: moorline-system" (printf "namespace: %q" $root.Release.Namespace) -}}
{{- end -}}

{{/* Like moorline.file, but merges the third argument into each object's metadata. An optional fourth argument
limits that to the objects with this name. */}}
{{- define "moorline.fileWithMetadata" -}}
{{- $metadata := index . 2 -}}
{{- $only := slice . 3 -}}
{{- range include "moorline.file" . | splitList "\n---\n" | rest }}
{{- $object := fromYaml . }}
{{- if or (empty $only) (has $object.metadata.name $only) }}
{{- range $key, $value := $metadata }}
{{- if $value }}
{{- $_ := mergeOverwrite $object.metadata (dict $key (deepCopy $value)) }}
{{- end }}
{{- end }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end -}}

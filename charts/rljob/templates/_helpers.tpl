{{- define "rljob.fullname" -}}
{{- ternary .Release.Name (printf "%s-rljob" .Release.Name) (contains "rljob" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "rljob.labels" -}}
app.kubernetes.io/name: rljob
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Selects the operator's pods. */}}
{{- define "rljob.operatorLabels" -}}
app.kubernetes.io/name: rljob
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end -}}

{{/* Takes the root context and one of the values' images. */}}
{{- define "rljob.image" -}}
{{- $root := index . 0 }}{{ $image := index . 1 -}}
{{- if regexMatch "[:@][^/]*$" $image.repository -}}
{{- fail (printf "The repository %s has a tag or a digest. Put that in the image's tag, as 1.0 or 1.0@sha256:..." $image.repository) -}}
{{- end -}}
{{- with $root.Values.imageRegistry }}{{ trimSuffix "/" . }}/{{ end }}{{ $image.repository }}:{{ $image.tag | default $root.Chart.AppVersion }}
{{- end -}}

{{/* What rljob_operator/jobs/config.py reads. */}}
{{- define "rljob.config" -}}
{{- $worker := .Values.worker -}}
{{- $images := dict -}}
{{- range $backend, $image := dict "hf" $worker.image "vllm" $worker.vllmImage "sglang" $worker.sglangImage -}}
{{- $_ := set $images $backend (include "rljob.image" (list $ $image)) -}}
{{- end -}}
{{- $operator := dict
  "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace))
  "podSelector" (dict "matchLabels" (include "rljob.operatorLabels" . | fromYaml)) -}}
{{- if not (has .Values.scheduling.default (append (.Values.scheduling.enabled | default list) "none")) -}}
{{- fail "scheduling.default must be none, or one of scheduling.enabled." -}}
{{- end -}}
{{- dict
  "name" (printf "%s-operator" (include "rljob.fullname" .))
  "namespace" .Release.Namespace
  "namespaces" .Values.namespaces
  "logFormat" .Values.logFormat
  "worker" (set (omit $worker "image" "vllmImage" "sglangImage") "images" $images)
  "profiles" .Values.profiles
  "scheduling" .Values.scheduling
  "networkPolicy" (dict "enabled" .Values.networkPolicy.enabled "readers" (prepend (.Values.networkPolicy.scrapers | default list) $operator))
  | merge (pick .Values.operator "port" "leaseSeconds" "retrySeconds" "auditSeconds") | toYaml -}}
{{- end -}}

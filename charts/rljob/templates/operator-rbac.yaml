{{- $name := printf "%s-operator" (include "rljob.fullname" .) }}
{{- $enabled := .Values.scheduling.enabled | default list }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
---
# In its own namespace: its Lease, and the key that it derives the jobs' tokens from.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-own
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-own
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-own}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}]
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
# Where jobs are.
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rljob.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [rljob.dev], resources: [rljobs], verbs: [get, list, watch, delete]}
  # The second is asked of whoever sets blockOwnerDeletion. No finalizer is ever added.
  - {apiGroups: [rljob.dev], resources: [rljobs/status, rljobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create]}
  - {apiGroups: [""], resources: [configmaps, services], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
  {{- if $.Values.networkPolicy.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, create, patch]}
  {{- end }}
  {{- if has "kueue" $enabled }}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, delete]}
  {{- end }}
  {{- if has "volcano" $enabled }}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [get, create, delete]}
  {{- end }}
  {{- if has "scheduler-plugins" $enabled }}
  - {apiGroups: [scheduling.x-k8s.io], resources: [podgroups], verbs: [get, create, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rljob.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}

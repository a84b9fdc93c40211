{{- /* For RoleBindings in a team's namespace. Whoever can create an RLJob can run any pod there. */ -}}
{{- range $role, $builtIn := dict "viewer" (list "view" "edit" "admin") "editor" (list "edit" "admin") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "rljob.fullname" $ }}-{{ $role }}
  labels:
    {{- include "rljob.labels" $ | nindent 4 }}
    {{- range ternary $builtIn list $.Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-{{ . }}: "true"
    {{- end }}
rules:
  - {apiGroups: [rljob.dev], resources: [rljobs], verbs: [get, list, watch]}
  - {apiGroups: [rljob.dev], resources: [rljobs/status, rljobs/scale], verbs: [get]}
  - {apiGroups: [""], resources: [pods, events, configmaps], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  {{- if eq $role "editor" }}
  - {apiGroups: [rljob.dev], resources: [rljobs], verbs: [create, update, patch, delete]}
  - {apiGroups: [rljob.dev], resources: [rljobs/scale], verbs: [update, patch]}
  # For `rljob submit` and `rljob download`.
  - {apiGroups: [""], resources: [configmaps], verbs: [create, update, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  {{- end }}
{{- end }}

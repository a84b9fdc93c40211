{{- $name := printf "%s-operator" (include "rljob.fullname" .) }}
{{- $operator := .Values.operator }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
data:
  config.yaml: | {{- include "rljob.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels: {{- include "rljob.operatorLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rljob.operatorLabels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "rljob.config" . | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      securityContext: {{ toJson $operator.podSecurityContext }}
      imagePullSecrets: {{ toJson $operator.imagePullSecrets }}
      nodeSelector: {{ toJson $operator.nodeSelector }}
      tolerations: {{ toJson $operator.tolerations }}
      {{- with $operator.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rljob.operatorLabels" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ include "rljob.image" (list . $operator.image) | quote }}
          imagePullPolicy: {{ $operator.imagePullPolicy }}
          ports:
            - {name: metrics, containerPort: {{ $operator.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/rljob, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.operatorLabels" . | nindent 4 }}
spec:
  selector: {{- include "rljob.operatorLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "rljob.operatorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.scrapers }}
  ingress:
    - from: {{ toJson . }}
      ports: [{port: metrics}]
  {{- end }}
{{- end }}

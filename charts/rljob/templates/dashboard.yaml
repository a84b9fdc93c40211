{{- if .Values.dashboard.enabled }}
{{- $name := printf "%s-dashboard" (include "rljob.fullname" .) }}
{{- $dashboard := .Values.dashboard }}
{{- $operator := .Values.operator }}
{{- $labels := set (include "rljob.operatorLabels" . | fromYaml) "app.kubernetes.io/component" "dashboard" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rljob.labels" . | nindent 4 }}
spec:
  replicas: {{ $dashboard.replicas }}
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ toJson $labels }}
    spec:
      # It has no rights of its own: every request to Kubernetes carries the viewer's token.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{ toJson $operator.podSecurityContext }}
      imagePullSecrets: {{ toJson $operator.imagePullSecrets }}
      nodeSelector: {{ toJson $operator.nodeSelector }}
      tolerations: {{ toJson $operator.tolerations }}
      containers:
        - name: dashboard
          image: {{ include "rljob.image" (list . $operator.image) | quote }}
          imagePullPolicy: {{ $operator.imagePullPolicy }}
          command: [python, -m, rljob_operator.dashboard, --ca-file=/etc/kubernetes-ca/ca.crt]
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 120
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $dashboard.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ca, mountPath: /etc/kubernetes-ca, readOnly: true}
      volumes:
        - name: ca
          configMap: {name: kube-root-ca.crt}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector: {{ toJson $labels }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- with $dashboard.ingress }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "rljob.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  # Always TLS, since viewers' tokens pass through it.
  tls:
    - hosts: [{{ quote .host }}]
      {{- with .tlsSecretName }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: http}}}}
{{- end }}
{{- end }}
{{- end }}

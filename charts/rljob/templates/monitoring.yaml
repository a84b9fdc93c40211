{{- $name := include "rljob.fullname" . }}
{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "rljob.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitors }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "rljob.operatorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    # Its `namespace` label is the job's, and must not give way to the operator's own.
    - {port: metrics, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-workers
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ toJson (ternary (dict "any" true) (dict "matchNames" .Values.namespaces) (empty .Values.namespaces)) }}
  selector:
    matchExpressions:
      - {key: rljob.dev/role, operator: In, values: [trainer, generation]}
  podMetricsEndpoints:
    - port: http
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_ready], regex: "true"}
        - {action: labelmap, regex: __meta_kubernetes_pod_label_rljob_dev_(role|index)}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_rljob_dev_job], targetLabel: rljob}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
        # A worker asks for its job's token, which Prometheus cannot know. The operator relays the request.
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace, rljob, instance]
          separator: /
          replacement: /metrics/$1
          targetLabel: __metrics_path__
        - action: replace
          replacement: {{ $name }}-operator.{{ .Release.Namespace }}.svc:8080
          targetLabel: __address__
      metricRelabelings:
        - {action: labeldrop, regex: exported_rljob}
{{- end }}
{{- if $monitoring.alerts.enabled }}
{{- $alerts := $monitoring.alerts }}
{{- $job := "{{ $labels.namespace }}/{{ $labels.rljob }}" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  groups:
    - name: rljob
      rules:
        - record: rljob:reward:mean10m
          expr: avg by (namespace, rljob) (avg_over_time(rljob_trainer_metric{name="reward", index="0"}[10m]))
        - alert: RLJobStalled
          # The same pod has been there all that time, and still is.
          expr: |
            max by (namespace, rljob) (
              changes(rljob_trainer_step{index="0"}[{{ $alerts.stalledMinutes }}m]) == 0
              and rljob_trainer_step offset {{ $alerts.stalledMinutes }}m
              and rljob_trainer_step
            )
          labels: {severity: warning}
          annotations:
            summary: "{{ $job }} has finished no step in {{ $alerts.stalledMinutes }} minutes."
        - alert: RLJobRestarting
          # Not increase(), which misses the restart that creates a series.
          expr: |
            sum by (namespace, rljob, role) (
              rljob_restarts_total - (rljob_restarts_total offset 1h or rljob_restarts_total * 0)
            ) >= {{ $alerts.restartsPerHour }}
          labels: {severity: warning}
          annotations:
            summary: "{{ $job }} has had {{ "{{ $value }} {{ $labels.role }}" }} restarts in an hour."
        - alert: RLJobRewardCollapsed
          # The floor keeps a reward that wavers around 0 from counting.
          expr: |
            max_over_time(rljob:reward:mean10m[6h]) - rljob:reward:mean10m
            > clamp_min({{ $alerts.rewardLostShare }} * abs(max_over_time(rljob:reward:mean10m[6h])), {{ $alerts.rewardLostAtLeast }})
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The reward of {{ $job }} has fallen far below its best of the last 6 hours."
        - alert: RLJobOperatorDown
          expr: absent(rljob_leader == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No RLJob operator leads. Running jobs go on, but nothing is started or restarted.
        - alert: RLJobReconcileErrors
          expr: sum(rate(rljob_reconcile_errors_total[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The RLJob operator has been failing to reconcile for 15 minutes. Its log says why.
{{- end }}
{{- if $monitoring.grafana.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-grafana
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson (merge (include "rljob.labels" . | fromYaml) $monitoring.grafana.labels) }}
data:
  rljob.json: {{ .Files.Get "files/grafana-dashboard.json" | quote }}
{{- end }}

{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "proxyshift.metadata" (dict "name" "proxyshift" "namespace" .Release.Namespace "labels" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: proxyshift}
  podMetricsEndpoints:
    - port: metrics
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: replace, replacement: proxyshift, targetLabel: job}
        # Some rules look back a day, so a node's series must outlive its pod.
        - {action: labeldrop, regex: pod}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "proxyshift.metadata" (dict "name" "proxyshift" "namespace" .Release.Namespace "labels" .Values.prometheusRule.labels) }}
spec:
  {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
{{- $namespace := .Values.dashboard.namespace | default .Release.Namespace }}
---
apiVersion: v1
kind: ConfigMap
{{ include "proxyshift.metadata" (dict "name" "proxyshift-dashboard" "namespace" $namespace "labels" .Values.dashboard.labels) }}
data:
  proxyshift.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}

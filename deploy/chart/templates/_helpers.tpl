{{/* Takes a dict: name, and optionally namespace and labels. */}}
{{- define "proxyshift.metadata" -}}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- merge (dict "app.kubernetes.io/name" "proxyshift") (.labels | default dict) | toYaml | nindent 4 }}
{{- end }}

{{/* The slots' names, as a JSON list. */}}
{{- define "proxyshift.slots" -}}
{{- $names := list }}
{{- range until (int .Values.slots) }}
{{- $names = append $names (printf "proxyshift-slot-%d" .) }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* One argument, safe from the kubelet, which expands $(NAME) and $$. */}}
{{- define "proxyshift.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* Gives the agent a role. Takes a dict: root, name, and namespace unless it is a ClusterRole. */}}
{{- define "proxyshift.roleBinding" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "proxyshift.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: proxyshift, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}

{{/* A binding, and its policy up to the variable `node`. Takes a dict: root and name. */}}
{{- define "proxyshift.policy" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "proxyshift.metadata" . }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "proxyshift.metadata" . }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .root.Release.Namespace }}:proxyshift'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
{{- end }}

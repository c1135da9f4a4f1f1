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

{{/* Takes a dict: root, name, namespace unless it is a ClusterRole, and account unless it is the agent's. */}}
{{- define "proxyshift.roleBinding" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "proxyshift.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .account | default "proxyshift" }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}

{{/* A binding, and its policy up to the variable `node`. Takes a dict: root, name, and account as above. */}}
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
    - name: is-the-{{ empty .account | ternary "agent" "controller" }}
      expression: request.userInfo.username == 'system:serviceaccount:{{ .root.Release.Namespace }}:{{ .account | default "proxyshift" }}'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
{{- end }}

{{/* Not empty if the controller runs. An upgrade with --reuse-values has no `controller`. */}}
{{- define "proxyshift.hasController" -}}
{{ if and (dig "controller" "enabled" true (merge (dict) .Values)) (not .Values.observeOnly) }}true{{ end }}
{{- end }}

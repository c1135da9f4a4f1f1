{{- /*
Whether the maps `new` and `old` differ only in `keys`. It names no other field, so those of later releases are covered
too. A loop is slow in CEL, so this skips it for equal maps, and finds a removed key by counting.
*/}}
{{- define "proxyshift.sameExcept" -}}
{{ .new }} == {{ .old }} ||
size({{ .new }}) - size({{ toJson .keys }}.filter(key, key in {{ .new }})) ==
size({{ .old }}) - size({{ toJson .keys }}.filter(key, key in {{ .old }})) &&
{{ .new }}.all(key, {{ .new }}[?key] == {{ .old }}[?key] || key in {{ toJson .keys }})
{{- end }}

{{- if .Values.admissionPolicy.enabled }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "the admission policy needs Kubernetes 1.30: set admissionPolicy.enabled=false" }}
{{- end }}
{{- $labels := list "proxyshift.dev/mode" }}
{{- if not .Values.observeOnly }}
{{- $labels = append $labels "proxyshift.dev/kube-proxy" }}
{{- end }}
{{- $annotations := list "proxyshift.dev/status" "proxyshift.dev/agent" }}
{{- $conditions := list "KubeProxyResidue" "NFTablesMigrationBlocked" }}
{{- $metadata := dict "new" "dyn(object.metadata)" "old" "dyn(oldObject.metadata)" }}
{{ include "proxyshift.policy" (dict "root" . "name" "proxyshift-node") }}
    {{- range $name, $object := dict "new" "object" "old" "oldObject" }}
    - name: {{ $name }}Labels
      expression: dyn({{ $object }}).metadata.?labels.orValue({})
    - name: {{ $name }}Annotations
      expression: dyn({{ $object }}).metadata.?annotations.orValue({})
    - name: {{ $name }}Conditions
      expression: |-
        dyn({{ $object }}).status.?conditions.orValue([]).filter(c, !(c.type in {{ toJson $conditions }}))
    {{- end }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  validations:
    - reason: Forbidden
      message: an agent may write only the Node that its token names
      expression: object.metadata.name == variables.node
    - reason: Forbidden
      message: an agent may change no label but {{ join " and " $labels }}
      expression: |-
        {{- include "proxyshift.sameExcept" (dict "new" "variables.newLabels" "old" "variables.oldLabels" "keys" $labels) | nindent 8 }}
    - reason: Forbidden
      message: an agent may change no annotation but {{ join " and " $annotations }}
      expression: |-
        {{- include "proxyshift.sameExcept" (dict "new" "variables.newAnnotations" "old" "variables.oldAnnotations" "keys" $annotations) | nindent 8 }}
    - reason: Forbidden
      message: an agent may change no metadata but its labels and annotations
      expression: |-
        {{- include "proxyshift.sameExcept" (set $metadata "keys" (list "labels" "annotations" "managedFields")) | nindent 8 }}
    - reason: Forbidden
      message: an agent may not change a Node's spec
      expression: object.spec == oldObject.spec
    # In any order: a merge can move them.
    - reason: Forbidden
      message: an agent may change no condition but {{ join " and " $conditions }}
      expression: |-
        variables.newConditions == variables.oldConditions ||
        size(variables.newConditions) == size(variables.oldConditions) &&
        sets.equivalent(variables.newConditions, variables.oldConditions)
    - reason: Forbidden
      message: an agent may change no part of the status but its conditions
      expression: |-
        {{- include "proxyshift.sameExcept" (dict "new" "dyn(object.status)" "old" "dyn(oldObject.status)" "keys" (list "conditions")) | nindent 8 }}
---
{{ include "proxyshift.policy" (dict "root" . "name" "proxyshift-events") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
  validations:
    - reason: Forbidden
      message: an agent may record Events only about the Node that its token names
      expression: |-
        variables.node != '' && !has(object.related) &&
        dyn(object).involvedObject.?kind.orValue('') == 'Node' &&
        dyn(object).involvedObject.?name.orValue('') == variables.node
---
{{ include "proxyshift.policy" (dict "root" . "name" "proxyshift-slots") }}
  matchConstraints:
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        resources: [leases]
        resourceNames: {{ include "proxyshift.slots" . }}
        operations: [UPDATE]
  validations:
    - reason: Forbidden
      message: an agent may give a slot only to the Node that its token names, or to nobody
      expression: variables.node != '' && object.?spec.?holderIdentity.orValue('') in ['', variables.node]
    - reason: Forbidden
      message: an agent may not change a slot's metadata
      expression: |-
        {{- include "proxyshift.sameExcept" (set $metadata "keys" (list "managedFields")) | nindent 8 }}
{{- end }}

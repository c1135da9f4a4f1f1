{{- if and .Values.admissionPolicy.enabled (include "proxyshift.hasController" .) }}
{{- $account := "proxyshift-controller" }}
{{- $annotations := list "proxyshift.dev/request" "proxyshift.dev/soak" "proxyshift.dev/waive" "proxyshift.dev/rollout" }}
{{- $label := "proxyshift.dev/kube-proxy" }}
{{ include "proxyshift.policy" (dict "root" . "name" "proxyshift-controller-nodes" "account" $account) }}
    {{- range $name, $object := dict "new" "object" "old" "oldObject" }}
    - name: {{ $name }}Labels
      expression: dyn({{ $object }}).metadata.?labels.orValue({})
    - name: {{ $name }}Annotations
      expression: dyn({{ $object }}).metadata.?annotations.orValue({})
    {{- end }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  validations:
    - reason: Forbidden
      message: the controller may change no annotation but {{ join ", " $annotations }}
      expression: |-
        {{- include "proxyshift.sameExcept" (dict "new" "variables.newAnnotations" "old" "variables.oldAnnotations" "keys" $annotations) | nindent 8 }}
    - reason: Forbidden
      message: the controller may remove the label {{ $label }}, and change no other
      expression: |-
        variables.newLabels == variables.oldLabels || !({{ toJson $label }} in variables.newLabels) && (
        {{- include "proxyshift.sameExcept" (dict "new" "variables.newLabels" "old" "variables.oldLabels" "keys" (list $label)) | nindent 8 }})
    - reason: Forbidden
      message: the controller may change nothing of a Node but labels and annotations
      expression: |-
        object.spec == oldObject.spec && object.status == oldObject.status && (
        {{- include "proxyshift.sameExcept" (dict "new" "dyn(object.metadata)" "old" "dyn(oldObject.metadata)" "keys" (list "labels" "annotations" "managedFields")) | nindent 8 }})
---
{{ include "proxyshift.policy" (dict "root" . "name" "proxyshift-controller-pods" "account" $account) }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
  validations:
    - reason: Forbidden
      message: the controller may delete no pod but kube-proxy's
      expression: |-
        dyn(oldObject).metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet' &&
        owner.name in ['kube-proxy', 'kube-proxy-iptables', 'kube-proxy-ipvs', 'kube-proxy-nftables'])
{{- end }}

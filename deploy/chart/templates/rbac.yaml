apiVersion: v1
kind: ServiceAccount
{{ include "proxyshift.metadata" (dict "name" "proxyshift" "namespace" .Release.Namespace) }}
---
{{- $role := dict "root" . "name" "proxyshift" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "proxyshift.metadata" $role }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Covers labels, annotations and conditions, but not the spec: no taints and no cordon.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Listed for verify, and watched only during a handover, whose standby follows them.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # For the rehearsal: nftables mode drops what goes to an unallocated address of these ranges.
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
---
{{ include "proxyshift.roleBinding" $role }}
---
{{- $role = dict "root" . "name" "proxyshift-events" "namespace" "default" }}
# A Node's Events live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "proxyshift.metadata" $role }}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
{{ include "proxyshift.roleBinding" $role }}
---
{{- $role = dict "root" . "name" "proxyshift-kube-proxy" "namespace" "kube-system" }}
{{- $names := "[kube-proxy, kube-proxy-iptables, kube-proxy-ipvs, kube-proxy-nftables]" }}
# The label switch checks that the split of kube-proxy's DaemonSet is whole.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "proxyshift.metadata" $role }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: {{ $names }}
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: {{ $names }}
    verbs: [get]
---
{{ include "proxyshift.roleBinding" $role }}
{{- if not .Values.observeOnly }}
---
{{- $role = dict "root" . "name" "proxyshift-slots" "namespace" .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "proxyshift.metadata" $role }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: {{ include "proxyshift.slots" . }}
    verbs: [get, update]
---
{{ include "proxyshift.roleBinding" $role }}
{{- end }}

{{- if include "proxyshift.hasController" . }}
{{- $name := "proxyshift-controller" }}
{{- $own := dict "name" $name "namespace" .Release.Namespace }}
{{- $values := .Values.controller | default dict }}
apiVersion: v1
kind: ServiceAccount
{{ include "proxyshift.metadata" $own }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
{{ include "proxyshift.metadata" $own }}
---
{{- $role := dict "root" . "name" $name "account" $name }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "proxyshift.metadata" $role }}
rules:
  - apiGroups: [proxyshift.dev]
    resources: [proxyrollouts]
    verbs: [list, watch]
  - apiGroups: [proxyshift.dev]
    resources: [proxyrollouts/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Covers labels and annotations, but not the spec.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
{{ include "proxyshift.roleBinding" $role }}
---
{{- $role = dict "root" . "name" $name "account" $name "namespace" .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "proxyshift.metadata" $role }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
{{ include "proxyshift.roleBinding" $role }}
---
{{- $role = dict "root" . "name" "proxyshift-controller-kube-proxy" "account" $name "namespace" "kube-system" }}
{{- $names := "[kube-proxy, kube-proxy-iptables, kube-proxy-ipvs, kube-proxy-nftables]" }}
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
  # For a restart. The admission policy leaves it only kube-proxy's.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
---
{{ include "proxyshift.roleBinding" $role }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "proxyshift.metadata" $own }}
spec:
  replicas: {{ $values.replicas | default 1 | int }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- dict "nodeSelector" (merge (dict "kubernetes.io/os" "linux") ($values.nodeSelector | default dict)) | toYaml | nindent 6 }}
      {{- with $values.tolerations }}
      {{- dict "tolerations" . | toYaml | nindent 6 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      {{- dict "imagePullSecrets" . | toYaml | nindent 6 }}
      {{- end }}
      containers:
        - name: controller
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | toYaml }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            - --slots={{ int .Values.slots }}
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- with .Values.apiServer }}
            - {{ printf "--api-server=%s" . | include "proxyshift.literal" }}
            {{- end }}
          {{- with $values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
{{- end }}

apiVersion: v1
kind: Namespace
metadata:
  name: proxyshift
  labels:
    app.kubernetes.io/name: proxyshift
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: proxyshift
  namespace: proxyshift
  labels: {app.kubernetes.io/name: proxyshift}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: proxyshift
  labels: {app.kubernetes.io/name: proxyshift}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Covers labels, annotations and conditions, but not the spec: no taints and no cordon.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Listed, never watched: for verify, and when a handover finds a difference.
  - apiGroups: [""]
    resources: [services]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: proxyshift
  labels: {app.kubernetes.io/name: proxyshift}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: proxyshift}
subjects:
  - {kind: ServiceAccount, name: proxyshift, namespace: proxyshift}
---
# A Node's Events live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: proxyshift-events
  namespace: default
  labels: {app.kubernetes.io/name: proxyshift}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: proxyshift-events
  namespace: default
  labels: {app.kubernetes.io/name: proxyshift}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: proxyshift-events}
subjects:
  - {kind: ServiceAccount, name: proxyshift, namespace: proxyshift}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: proxyshift
  namespace: proxyshift
  labels: {app.kubernetes.io/name: proxyshift}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: proxyshift}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: proxyshift}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "19249"
    spec:
      serviceAccountName: proxyshift
      hostNetwork: true
      hostPID: true
      # The node's own resolver: cluster DNS lies behind a Service.
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          # Build it with `just image`, and put your registry's name in front.
          image: proxyshift:0.1.0
          args: [agent, --host-root=/host, --log-format=json]
          env:
            # For commands run with `kubectl exec`.
            - {name: PROXYSHIFT_HOST_ROOT, value: /host}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: 19249}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          # No limits: the need grows with the node's rules, and a cleanup should not be killed halfway.
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: state, mountPath: /var/lib/proxyshift}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: state
          hostPath: {path: /var/lib/proxyshift, type: DirectoryOrCreate}

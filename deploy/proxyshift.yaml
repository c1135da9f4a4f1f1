# Rendered from deploy/chart by `just manifest`. Make changes there.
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
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: proxyshift
  labels:
    app.kubernetes.io/name: proxyshift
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: proxyshift
  labels:
    app.kubernetes.io/name: proxyshift
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: proxyshift}
subjects:
  - {kind: ServiceAccount, name: proxyshift, namespace: "proxyshift"}
---
# A Node's Events live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: proxyshift-events
  namespace: "default"
  labels:
    app.kubernetes.io/name: proxyshift
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# The label switch checks that the split of kube-proxy's DaemonSet is whole.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: proxyshift-kube-proxy
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: proxyshift
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [kube-proxy, kube-proxy-iptables, kube-proxy-ipvs, kube-proxy-nftables]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-proxy, kube-proxy-iptables, kube-proxy-ipvs, kube-proxy-nftables]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: proxyshift-slots
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["proxyshift-slot-0"]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: proxyshift-events
  namespace: "default"
  labels:
    app.kubernetes.io/name: proxyshift
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: proxyshift-events}
subjects:
  - {kind: ServiceAccount, name: proxyshift, namespace: "proxyshift"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: proxyshift-kube-proxy
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: proxyshift
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: proxyshift-kube-proxy}
subjects:
  - {kind: ServiceAccount, name: proxyshift, namespace: "proxyshift"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: proxyshift-slots
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: proxyshift-slots}
subjects:
  - {kind: ServiceAccount, name: proxyshift, namespace: "proxyshift"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: proxyshift
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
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
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
        - name: agent
          image: proxyshift:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --host-root=/host
            - --listen=:19249
            - --log-format=json
            - --log-level=info
            - --slots-namespace=proxyshift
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
          resources:
            requests:
              cpu: 20m
              memory: 96Mi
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
---
# No spec, so that an upgrade leaves the holder alone.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: proxyshift-slot-0
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: proxyshift-node
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:proxyshift:proxyshift'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: newLabels
      expression: dyn(object).metadata.?labels.orValue({})
    - name: newAnnotations
      expression: dyn(object).metadata.?annotations.orValue({})
    - name: newConditions
      expression: |-
        dyn(object).status.?conditions.orValue([]).filter(c, !(c.type in ["KubeProxyResidue","NFTablesMigrationBlocked"]))
    - name: oldLabels
      expression: dyn(oldObject).metadata.?labels.orValue({})
    - name: oldAnnotations
      expression: dyn(oldObject).metadata.?annotations.orValue({})
    - name: oldConditions
      expression: |-
        dyn(oldObject).status.?conditions.orValue([]).filter(c, !(c.type in ["KubeProxyResidue","NFTablesMigrationBlocked"]))
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  validations:
    - reason: Forbidden
      message: an agent may write only the Node that its token names
      expression: object.metadata.name == variables.node
    - reason: Forbidden
      message: an agent may change no label but proxyshift.dev/mode and proxyshift.dev/kube-proxy
      expression: |-
        variables.newLabels == variables.oldLabels ||
        size(variables.newLabels) - size(["proxyshift.dev/mode","proxyshift.dev/kube-proxy"].filter(key, key in variables.newLabels)) ==
        size(variables.oldLabels) - size(["proxyshift.dev/mode","proxyshift.dev/kube-proxy"].filter(key, key in variables.oldLabels)) &&
        variables.newLabels.all(key, variables.newLabels[?key] == variables.oldLabels[?key] || key in ["proxyshift.dev/mode","proxyshift.dev/kube-proxy"])
    - reason: Forbidden
      message: an agent may change no annotation but proxyshift.dev/status and proxyshift.dev/agent
      expression: |-
        variables.newAnnotations == variables.oldAnnotations ||
        size(variables.newAnnotations) - size(["proxyshift.dev/status","proxyshift.dev/agent"].filter(key, key in variables.newAnnotations)) ==
        size(variables.oldAnnotations) - size(["proxyshift.dev/status","proxyshift.dev/agent"].filter(key, key in variables.oldAnnotations)) &&
        variables.newAnnotations.all(key, variables.newAnnotations[?key] == variables.oldAnnotations[?key] || key in ["proxyshift.dev/status","proxyshift.dev/agent"])
    - reason: Forbidden
      message: an agent may change no metadata but its labels and annotations
      expression: |-
        dyn(object.metadata) == dyn(oldObject.metadata) ||
        size(dyn(object.metadata)) - size(["labels","annotations","managedFields"].filter(key, key in dyn(object.metadata))) ==
        size(dyn(oldObject.metadata)) - size(["labels","annotations","managedFields"].filter(key, key in dyn(oldObject.metadata))) &&
        dyn(object.metadata).all(key, dyn(object.metadata)[?key] == dyn(oldObject.metadata)[?key] || key in ["labels","annotations","managedFields"])
    - reason: Forbidden
      message: an agent may not change a Node's spec
      expression: object.spec == oldObject.spec
    # In any order: a merge can move them.
    - reason: Forbidden
      message: an agent may change no condition but KubeProxyResidue and NFTablesMigrationBlocked
      expression: |-
        variables.newConditions == variables.oldConditions ||
        size(variables.newConditions) == size(variables.oldConditions) &&
        sets.equivalent(variables.newConditions, variables.oldConditions)
    - reason: Forbidden
      message: an agent may change no part of the status but its conditions
      expression: |-
        dyn(object.status) == dyn(oldObject.status) ||
        size(dyn(object.status)) - size(["conditions"].filter(key, key in dyn(object.status))) ==
        size(dyn(oldObject.status)) - size(["conditions"].filter(key, key in dyn(oldObject.status))) &&
        dyn(object.status).all(key, dyn(object.status)[?key] == dyn(oldObject.status)[?key] || key in ["conditions"])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: proxyshift-events
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:proxyshift:proxyshift'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: proxyshift-slots
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:proxyshift:proxyshift'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  matchConstraints:
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        resources: [leases]
        resourceNames: ["proxyshift-slot-0"]
        operations: [UPDATE]
  validations:
    - reason: Forbidden
      message: an agent may give a slot only to the Node that its token names, or to nobody
      expression: variables.node != '' && object.?spec.?holderIdentity.orValue('') in ['', variables.node]
    - reason: Forbidden
      message: an agent may not change a slot's metadata
      expression: |-
        dyn(object.metadata) == dyn(oldObject.metadata) ||
        size(dyn(object.metadata)) - size(["managedFields"].filter(key, key in dyn(object.metadata))) ==
        size(dyn(oldObject.metadata)) - size(["managedFields"].filter(key, key in dyn(oldObject.metadata))) &&
        dyn(object.metadata).all(key, dyn(object.metadata)[?key] == dyn(oldObject.metadata)[?key] || key in ["managedFields"])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: proxyshift-node
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  policyName: proxyshift-node
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: proxyshift-events
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  policyName: proxyshift-events
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: proxyshift-slots
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  policyName: proxyshift-slots
  validationActions: [Deny]

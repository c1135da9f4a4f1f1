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
  name: proxyshift-controller
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: proxyshift
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
---
# Not under crds/, which Helm never upgrades.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: proxyrollouts.proxyshift.dev
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  group: proxyshift.dev
  scope: Cluster
  names: {kind: ProxyRollout, plural: proxyrollouts, singular: proxyrollout}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Mode, type: string, jsonPath: .spec.target.mode}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Stage, type: string, jsonPath: .status.stage}
        - {name: Done, type: string, jsonPath: .status.progress}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: Moves or restarts kube-proxy, stage by stage, each node behind a standby.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [target]
              x-kubernetes-validations:
                - rule: "!has(self.rollBack) || !self.rollBack || has(self.target.mode) && !(has(self.target.finalize) && self.target.finalize)"
                  message: rollBack undoes a move to a mode, and nothing else
              properties:
                target:
                  description: A mode, or else an image or a restart.
                  type: object
                  x-kubernetes-validations:
                    - rule: has(self.mode) != (has(self.image) || has(self.restart)) && (has(self.mode) || !has(self.finalize))
                      message: the target must be a mode, or else an image or a restart
                  properties:
                    mode: {type: string, enum: [iptables, ipvs, nftables], description: The mode to move to.}
                    finalize: {type: boolean, description: Give the nodes back to the stock DaemonSet.}
                    image: {type: string, minLength: 1, maxLength: 512, description: Restart each kube-proxy once its DaemonSet has this image.}
                    restart: {type: string, minLength: 1, maxLength: 128, description: Restart each kube-proxy once for each value.}
                stages:
                  description: In order. A node belongs to the first that selects it, and is left alone if none does. The default is one stage, of all nodes.
                  type: array
                  minItems: 1
                  maxItems: 50
                  default: [{name: all}]
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    x-kubernetes-validations:
                      - {rule: "!has(self.nodes) || !has(self.nodeSelector)", message: a stage has nodes or a nodeSelector}
                    properties:
                      name: {type: string, minLength: 1, maxLength: 63, description: For the status and for approvals.}
                      nodes: {type: array, maxItems: 500, items: {type: string}, description: Its nodes by name.}
                      nodeSelector:
                        description: Its nodes by their labels. With neither this nor nodes, the stage has every node that is left.
                        type: object
                        x-kubernetes-map-type: atomic
                        properties:
                          matchLabels: {type: object, additionalProperties: {type: string}}
                          matchExpressions:
                            type: array
                            items:
                              type: object
                              required: [key, operator]
                              properties:
                                key: {type: string}
                                operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                values: {type: array, items: {type: string}}
                      concurrency: {x-kubernetes-int-or-string: true, description: "How many move at once, such as 3 or 10%. The default is 1."}
                      soak: {type: string, maxLength: 40, description: "How long each node's agent watches it afterwards, such as 1h. One that soaks does not count as moving."}
                      approval: {type: boolean, description: Wait after this stage until it is approved.}
                approved: {type: array, maxItems: 50, items: {type: string}, description: The names of the approved stages.}
                paused: {type: boolean, description: Start no node.}
                rollBack: {type: boolean, description: Take each node in the target mode back to the mode that it came from.}
                retry: {type: string, maxLength: 128, description: "A new value forgets the failures, and tries those nodes again."}
                failureBudget: {type: integer, minimum: 0, maximum: 100, description: How many nodes may fail before the rollout stops. The default is 0.}
                windows:
                  description: If there are any, nodes start only within them.
                  type: array
                  maxItems: 20
                  items:
                    type: object
                    required: [startTime, endTime]
                    properties:
                      days: {type: array, items: {type: string, enum: [Mon, Tue, Wed, Thu, Fri, Sat, Sun]}, description: Mon to Sun. The default is every day.}
                      startTime: {type: string, pattern: "^([01][0-9]|2[0-3]):[0-5][0-9]$", description: "Such as 22:00."}
                      endTime: {type: string, pattern: "^([01][0-9]|2[0-3]):[0-5][0-9]$", description: Nodes that have started go on.}
                      timeZone: {type: string, description: Such as Europe/Berlin. The default is UTC.}
                gate:
                  description: Nodes start only while this query has samples, and none of them is 0. An error holds the rollout too.
                  type: object
                  required: [url, query]
                  properties:
                    url: {type: string, pattern: "^https?://\\S+$", description: "Prometheus's base URL. No credentials are sent, and the image has no CA certificates."}
                    query: {type: string, minLength: 1, maxLength: 4096, description: "Asked before each start. Write it as errors < bool 0.01."}
                waivers:
                  description: Findings that must not stop a move. Each is on a Node only during its turn.
                  type: array
                  maxItems: 48
                  items:
                    type: object
                    required: [id, reason, expires]
                    properties:
                      id: {type: string, pattern: "^[A-Za-z0-9-]+$", description: The finding's id.}
                      reason: {type: string, minLength: 1, description: For whoever reviews it.}
                      expires: {type: string, format: date-time, description: "When it stops counting, such as 2027-03-01T00:00:00Z."}
            status:
              type: object
              # Until the controller has seen it, an empty status would count as healthy.
              default: {observedGeneration: -1}
              x-kubernetes-preserve-unknown-fields: true
              properties:
                observedGeneration: {type: integer, format: int64}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: proxyshift-controller
  labels:
    app.kubernetes.io/name: proxyshift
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
  name: proxyshift-controller
  labels:
    app.kubernetes.io/name: proxyshift
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: proxyshift-controller}
subjects:
  - {kind: ServiceAccount, name: proxyshift-controller, namespace: "proxyshift"}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: proxyshift-controller
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [proxyshift-controller]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: proxyshift-controller-kube-proxy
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
  # For a restart. The admission policy leaves it only kube-proxy's.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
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
  name: proxyshift-controller
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: proxyshift-controller}
subjects:
  - {kind: ServiceAccount, name: proxyshift-controller, namespace: "proxyshift"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: proxyshift-controller-kube-proxy
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: proxyshift
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: proxyshift-controller-kube-proxy}
subjects:
  - {kind: ServiceAccount, name: proxyshift-controller, namespace: "proxyshift"}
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
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - auto
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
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
apiVersion: apps/v1
kind: Deployment
metadata:
  name: proxyshift-controller
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: proxyshift-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: proxyshift-controller}
    spec:
      serviceAccountName: proxyshift-controller
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: controller
          image: proxyshift:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --namespace=proxyshift
            - --slots=1
            - --log-format=json
            - --log-level=info
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: proxyshift-controller
  namespace: "proxyshift"
  labels:
    app.kubernetes.io/name: proxyshift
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
  name: proxyshift-controller-nodes
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:proxyshift:proxyshift-controller'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: newLabels
      expression: dyn(object).metadata.?labels.orValue({})
    - name: newAnnotations
      expression: dyn(object).metadata.?annotations.orValue({})
    - name: oldLabels
      expression: dyn(oldObject).metadata.?labels.orValue({})
    - name: oldAnnotations
      expression: dyn(oldObject).metadata.?annotations.orValue({})
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  validations:
    - reason: Forbidden
      message: the controller may change no annotation but proxyshift.dev/request, proxyshift.dev/soak, proxyshift.dev/waive, proxyshift.dev/rollout
      expression: |-
        variables.newAnnotations == variables.oldAnnotations ||
        size(variables.newAnnotations) - size(["proxyshift.dev/request","proxyshift.dev/soak","proxyshift.dev/waive","proxyshift.dev/rollout"].filter(key, key in variables.newAnnotations)) ==
        size(variables.oldAnnotations) - size(["proxyshift.dev/request","proxyshift.dev/soak","proxyshift.dev/waive","proxyshift.dev/rollout"].filter(key, key in variables.oldAnnotations)) &&
        variables.newAnnotations.all(key, variables.newAnnotations[?key] == variables.oldAnnotations[?key] || key in ["proxyshift.dev/request","proxyshift.dev/soak","proxyshift.dev/waive","proxyshift.dev/rollout"])
    - reason: Forbidden
      message: the controller may remove the label proxyshift.dev/kube-proxy, and change no other
      expression: |-
        variables.newLabels == variables.oldLabels || !("proxyshift.dev/kube-proxy" in variables.newLabels) && (
        variables.newLabels == variables.oldLabels ||
        size(variables.newLabels) - size(["proxyshift.dev/kube-proxy"].filter(key, key in variables.newLabels)) ==
        size(variables.oldLabels) - size(["proxyshift.dev/kube-proxy"].filter(key, key in variables.oldLabels)) &&
        variables.newLabels.all(key, variables.newLabels[?key] == variables.oldLabels[?key] || key in ["proxyshift.dev/kube-proxy"]))
    - reason: Forbidden
      message: the controller may change nothing of a Node but labels and annotations
      expression: |-
        object.spec == oldObject.spec && object.status == oldObject.status && (
        dyn(object.metadata) == dyn(oldObject.metadata) ||
        size(dyn(object.metadata)) - size(["labels","annotations","managedFields"].filter(key, key in dyn(object.metadata))) ==
        size(dyn(oldObject.metadata)) - size(["labels","annotations","managedFields"].filter(key, key in dyn(oldObject.metadata))) &&
        dyn(object.metadata).all(key, dyn(object.metadata)[?key] == dyn(oldObject.metadata)[?key] || key in ["labels","annotations","managedFields"]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: proxyshift-controller-pods
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  failurePolicy: Fail
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:proxyshift:proxyshift-controller'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
  validations:
    - reason: Forbidden
      message: the controller may delete no pod but kube-proxy's
      expression: |-
        dyn(oldObject).metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet' &&
        owner.name in ['kube-proxy', 'kube-proxy-iptables', 'kube-proxy-ipvs', 'kube-proxy-nftables'])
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
  name: proxyshift-controller-nodes
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  policyName: proxyshift-controller-nodes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: proxyshift-controller-pods
  labels:
    app.kubernetes.io/name: proxyshift
spec:
  policyName: proxyshift-controller-pods
  validationActions: [Deny]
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

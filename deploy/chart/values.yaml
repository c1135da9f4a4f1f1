# docs/chart.md describes each value.

image:
  # Build it with `just image`, and put your registry's name in front.
  repository: proxyshift
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# For example [{name: registry-login}].
imagePullSecrets: []

# The agent reports, and refuses every change.
observeOnly: false
# How many nodes may switch at once.
slots: 1

# The agent's options of the same names. Empty keeps the agent's default.
apiServer: ""
exec: ""
timeout: ""
soak: ""
targets: []
extraArgs: []

# Metrics and health, on the node's own addresses.
port: 19249
log:
  level: info
  format: json

# No limits: the need grows with the node's rules, and a cleanup should not be killed halfway.
resources:
  requests: {cpu: 20m, memory: 96Mi}
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
# Keeps off the nodes that run no DaemonSet or no kube-proxy.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
tolerations:
  - operator: Exists

# Carries out ProxyRollouts. It does not run with observeOnly.
controller:
  enabled: true
  replicas: 1
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  nodeSelector: {}
  tolerations: []

# Confines each agent to its own Node and keys. Needs Kubernetes 1.30.
admissionPolicy:
  enabled: true

# These two need the Prometheus Operator. `labels` are what your Prometheus selects them by.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  # Empty: the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"

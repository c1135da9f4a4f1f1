image:
  # Build it with `just image`, and put your registry's name in front.
  repository: proxyshift
  # Empty: the chart's appVersion. It may end in `@sha256:…`.
  tag: ""
  # As in a pod.
  pullPolicy: IfNotPresent
# For example `[{name: registry-login}]`.
imagePullSecrets: []

# The agent reports, and refuses every change.
observeOnly: false
# How many nodes may change mode at once, from 1 to 500.
slots: 1

# The API server's own address. Empty: the one that kube-proxy uses.
apiServer: ""
# A script for `sh` that restarts kube-proxy in `$PROXYSHIFT_MODE`. Empty: a label does that, or someone else.
exec: ""
# How long kube-proxy may take to be restarted and to sync. Empty: 15m.
timeout: ""
# How long each node is watched after its move. Empty: its real traffic alone, for 5s.
soak: ""
# Your own addresses to probe in a move, such as `tcp://10.96.0.50:5432`.
targets: []
# More arguments for the agent, in which Kubernetes expands `$(NAME)`.
extraArgs: []

# Metrics and health, on the node's own addresses.
port: 19249
log:
  # error, warn, info, debug or trace.
  level: info
  # json or text.
  format: json

# Enough for 10,000 Services. No limits: the need grows with the node's rules, and a cleanup should not be killed halfway.
resources:
  requests: {cpu: 20m, memory: 96Mi}
# Empty for none.
priorityClassName: system-node-critical
# Yours is added to it.
nodeSelector:
  kubernetes.io/os: linux
# Keeps off Fargate, EKS Auto Mode and virtual nodes. `null` for none.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
# Every taint. Yours replace it.
tolerations:
  - operator: Exists

controller:
  # It carries out ProxyRollouts, and does not run with observeOnly.
  enabled: true
  # One of them acts at a time.
  replicas: 1
  # Enough for 5,000 nodes.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  # As in a pod.
  nodeSelector: {}
  # As in a pod.
  tolerations: []

admissionPolicy:
  # Confines each agent to its own Node and keys. Needs Kubernetes 1.30.
  enabled: true

podMonitor:
  # Needs the Prometheus Operator, and replaces the `prometheus.io/scrape` annotations. It sets `instance` to the node's
  # name and `job` to `proxyshift`, and drops `pod`, so that a node's series outlive its agent's pod.
  enabled: false
  # Between scrapes.
  interval: 30s
  # What your Prometheus selects it by.
  labels: {}
prometheusRule:
  # The alerts. Needs the Prometheus Operator.
  enabled: false
  # What your Prometheus selects it by.
  labels: {}

dashboard:
  # A ConfigMap for Grafana's sidecar.
  enabled: false
  # Empty: the release's.
  namespace: ""
  # What the sidecar selects it by.
  labels:
    grafana_dashboard: "1"

apiVersion: apps/v1
kind: DaemonSet
{{ include "proxyshift.metadata" (dict "name" "proxyshift" "namespace" .Release.Namespace) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: proxyshift}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: proxyshift}
      {{- /* With both, a Prometheus that honours the annotations would raise each alert twice. */}}
      {{- if not .Values.podMonitor.enabled }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ int .Values.port | quote }}
      {{- end }}
    spec:
      serviceAccountName: proxyshift
      hostNetwork: true
      hostPID: true
      # The node's own resolver: cluster DNS lies behind a Service.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | toYaml }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --host-root=/host
            - --listen=:{{ int .Values.port }}
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            - --slots-namespace={{ .Release.Namespace }}
            {{- if .Values.observeOnly }}
            - --observe-only
            {{- end }}
            {{- range $key := list "apiServer" "exec" "timeout" "soak" }}
            {{- with get $.Values $key }}
            - {{ printf "--%s=%s" (kebabcase $key) . | include "proxyshift.literal" }}
            {{- end }}
            {{- end }}
            {{- range .Values.targets }}
            - {{ printf "--target=%s" . | include "proxyshift.literal" }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          env:
            # For commands run with `kubectl exec`.
            - {name: PROXYSHIFT_HOST_ROOT, value: /host}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: {{ int .Values.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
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

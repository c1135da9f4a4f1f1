{{- range include "proxyshift.slots" . | fromJsonArray }}
---
# No spec, so that an upgrade leaves the holder alone.
apiVersion: coordination.k8s.io/v1
kind: Lease
{{ include "proxyshift.metadata" (dict "name" . "namespace" $.Release.Namespace) }}
{{- end }}

# docs/reference/proxyrollout.md describes each field.
apiVersion: proxyshift.dev/v1alpha1
kind: ProxyRollout
metadata:
  name: to-nftables
spec:
  target: {mode: nftables}
  stages:
    - name: canary
      nodeSelector: {matchLabels: {pool: canary}}
      soak: 1h
      approval: true
    - name: rest
      concurrency: 10%
  approved: []

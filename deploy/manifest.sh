#!/bin/sh
# Prints deploy/proxyshift.yaml: a Namespace, and the chart with its default values. $HELM names another helm.
set -eu

objects=$("${HELM:-helm}" template proxyshift "$(dirname "$0")/chart" --namespace proxyshift --kube-version 1.30.0)

cat <<'END'
# Rendered from deploy/chart by `just manifest`. Make changes there.
apiVersion: v1
kind: Namespace
metadata:
  name: proxyshift
  labels:
    app.kubernetes.io/name: proxyshift
    pod-security.kubernetes.io/enforce: privileged
END
# Releases of Helm differ in their blank lines.
printf '%s\n' "$objects" | sed -e '/^# Source: /d' -e '/^$/d'

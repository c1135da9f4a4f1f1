#!/bin/sh
# Runs the phase of `kubeadm upgrade` that applies kube-proxy, on a node that passes for the control plane's.
set -eu
release=$(kubeadm version --output short | sed 's/[-+].*//')
server=$(kubectl config view --minify --output 'jsonpath={..server}')

# kubeadm wants the kubelet's configuration, and reads the API server's address from its pod.
kubeadm init phase upload-config kubelet --config kubeadm.yaml --kubeconfig "$KUBECONFIG"
cat >/var/lib/kubelet/instance-config.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
END
kubectl -n kube-system run kube-apiserver --image lab.invalid/pause:1 \
    --labels component=kube-apiserver,tier=control-plane \
    --annotations "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint=${server#https://}" \
    --overrides "{\"spec\": {\"nodeName\": \"$NODE_NAME\", \"terminationGracePeriodSeconds\": 0}}"
trap 'kubectl -n kube-system delete pod kube-apiserver' EXIT

kubeadm upgrade apply phase addon kube-proxy "$release" --kubeconfig "$KUBECONFIG"

apiVersion: v2
name: proxyshift
description: A node agent that moves kube-proxy between modes without losing a connection
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [kube-proxy, nftables, ipvs, iptables]

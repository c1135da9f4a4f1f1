# A template: render.sh fills in the fields between @ signs.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: proxyshift
spec:
  version: v@VERSION@
  shortDescription: Move kube-proxy to nftables without downtime
  description: |
    Audits a cluster's kube-proxy, then moves it between the ipvs, iptables and
    nftables modes: a canary first, then widening batches, with a way back.
  caveats: |
    `kubectl proxyshift audit` works at once. Moving nodes needs the proxyshift
    agent, which its Helm chart installs.
  platforms:
    - selector:
        matchLabels: {os: linux, arch: amd64}
      uri: "@BASE_URL@/kubectl-proxyshift-v@VERSION@-linux-amd64.tar.gz"
      sha256: "@SHA256 linux-amd64@"
      bin: kubectl-proxyshift
    - selector:
        matchLabels: {os: linux, arch: arm64}
      uri: "@BASE_URL@/kubectl-proxyshift-v@VERSION@-linux-arm64.tar.gz"
      sha256: "@SHA256 linux-arm64@"
      bin: kubectl-proxyshift
    - selector:
        matchLabels: {os: darwin, arch: amd64}
      uri: "@BASE_URL@/kubectl-proxyshift-v@VERSION@-darwin-amd64.tar.gz"
      sha256: "@SHA256 darwin-amd64@"
      bin: kubectl-proxyshift
    - selector:
        matchLabels: {os: darwin, arch: arm64}
      uri: "@BASE_URL@/kubectl-proxyshift-v@VERSION@-darwin-arm64.tar.gz"
      sha256: "@SHA256 darwin-arm64@"
      bin: kubectl-proxyshift
    - selector:
        matchLabels: {os: windows, arch: amd64}
      uri: "@BASE_URL@/kubectl-proxyshift-v@VERSION@-windows-amd64.tar.gz"
      sha256: "@SHA256 windows-amd64@"
      bin: kubectl-proxyshift.exe

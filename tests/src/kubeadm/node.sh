#!/bin/bash
# node.sh NAME ADDRESS POD_CIDR: the first process of a node, in namespaces and cgroups of its own.
set -euo pipefail
name=$1 address=$2 pods=$3 lab=$HOME
own=$lab/nodes/$name cow=/run/nodes/$name root=/run/nodes/$name/root
# This /proc is still the lab's, so it gives the id by which the lab knows this process.
read -r pid _ </proc/self/stat
hostname "$name"

# A copy-on-write view of this machine, so that hostPath volumes and stray writes stay in the node.
mkdir -p "$own"/{lib,log} "$cow"/{upper,work,root}
mount -t overlay root -o "lowerdir=/,upperdir=$cow/upper,workdir=$cow/work" "$root"
mount --bind "$own/lib" "$root/var/lib"
mount --bind "$own/log" "$root/var/log"
mount --mkdir --rbind "$lab" "$root$lab"
# The view leaves out other file systems, and the lab's programs may be on one.
for program in "$lab"/bin/*; do
    if [[ -L $program ]]; then dirname "$(readlink "$program")"; fi
done | sort -u | while read -r dir; do
    mount --mkdir --bind -o ro "$dir" "$root$dir"
done
mount -t tmpfs run "$root/run"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sys "$root/sys"

mount -t tmpfs dev "$root/dev"
cp -a /dev/{null,zero,full,random,urandom,tty} "$root/dev"
mkdir "$root"/dev/{pts,shm}
mount -t devpts -o newinstance,ptmxmode=666 pts "$root/dev/pts"
ln -s pts/ptmx /proc/self/fd "$root/dev"
# The kubelet does not start without it.
ln -s null "$root/dev/kmsg"

cgroups=$root/sys/fs/cgroup
if grep -qv '^0::' /proc/self/cgroup; then
    mount -t tmpfs cgroup "$cgroups"
    while IFS=: read -r _ controllers _; do
        [[ -z $controllers ]] || mount --mkdir -t cgroup -o "$controllers" cgroup "$cgroups/${controllers#name=}"
    done </proc/self/cgroup
else
    mount -t cgroup2 cgroup "$cgroups"
    mkdir "$cgroups/init"
    echo $$ >"$cgroups/init/cgroup.procs"
    sed 's/[^ ]\+/+&/g' "$cgroups/cgroup.controllers" >"$cgroups/cgroup.subtree_control"
fi

cd "$root"
mkdir -p mnt
pivot_root . mnt
umount --lazy /mnt
cd /
mount --make-rshared /

# The kubelet sets these, and they are machine-wide: it gets plain files instead.
for sysctl in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$sysctl" >"/run/sysctl.${sysctl##*/}"
    mount --bind "/run/sysctl.${sysctl##*/}" "/proc/sys/$sysctl"
done

tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
rm -rf /etc/cni/net.d /etc/kubernetes
mkdir -p /etc/cni/net.d /etc/kubernetes
cat >/etc/cni/net.d/10-lab.conflist <<END
{"cniVersion": "0.4.0", "name": "lab", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "$pods", "routes": [{"dst": "0.0.0.0/0"}]}}
]}
END
# Both leave OOM scores alone, which the lab may lack the right to lower.
cat >/etc/containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.invalid/pause:1"
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
END
# The disk is this machine's: however full it is, no pod is evicted and no image removed.
cat >/var/lib/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $lab/pki/ca.crt}}
cgroupDriver: cgroupfs
oomScoreAdj: 0
failSwapOn: false
resolvConf: ""
evictionHard: {memory.available: "0%"}
imageGCHighThresholdPercent: 100
END
cp "$own/kubelet.conf" /etc/kubernetes/kubelet.conf

containerd --config /etc/containerd.toml &>"$lab/logs/$name-containerd.log" &
mkfifo /run/start-kubelet
echo "$pid" >"$own/pid"
# Not before the images are there: a failed pull is tried again only after a pause.
read -r _ </run/start-kubelet
kubelet --config=/var/lib/kubelet.yaml --kubeconfig=/etc/kubernetes/kubelet.conf --node-ip="$address" \
    &>"$lab/logs/$name-kubelet.log" &
wait

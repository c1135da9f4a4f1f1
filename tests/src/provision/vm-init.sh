#!/busybox sh
# shellcheck shell=dash
# PID 1 of the VM. Its root is the host's, read-only; only /run and the lab's directory are writable.
set -eu
: "${lab:?the kernel command line names the directory of the lab}"

if [ "${1:-}" != serve ]; then
    /busybox mkdir -p /bin /host /cached
    /busybox --install -s /bin
    for module in /module-*; do insmod "$module"; done
    share=trans=virtio,version=9p2000.L,msize=512000
    mount -t 9p -o "$share,cache=loose,ro" host /host
    mount -t proc proc /host/proc
    mount -t sysfs sys /host/sys
    mount -t devtmpfs dev /host/dev
    mount -t tmpfs run /host/run
    ln -s /proc/self/fd /host/dev/fd
    ln -s fd/0 /host/dev/stdin
    ln -s fd/1 /host/dev/stdout
    ln -s fd/2 /host/dev/stderr

    # The lab's directory changes on both sides, so it is not cached. Its programs do not change.
    mount --bind "/host$lab/bin" /cached
    mount -t 9p -o "$share" lab "/host$lab"
    mount --move /cached "/host$lab/bin"

    printf '#!/bin/sh\nexec /sbin/modprobe -d %s/bin/kernel "$@"\n' "$lab" >/host/run/modprobe
    chmod +x /host/run/modprobe
    echo /run/modprobe >/host/proc/sys/kernel/modprobe
    cp /init /host/run/init
    exec switch_root /host /bin/sh /run/init serve
fi

export PATH=/usr/sbin:/usr/bin:/sbin:/bin
/run/modprobe -a ip_vs ip_vs_rr nf_conntrack

# Commands arrive in a namespace of their own, out of reach of the node's rules.
printf 'netns add control\nlink set eth0 netns control\nlink set lo up\n' | ip -batch -
printf 'addr add 192.168.70.2/24 dev eth0\nlink set eth0 up\n' | ip -netns control -batch -

# No exec: this shell stays to reap orphans.
"$lab/bin/proxyshift-lab" serve-guest
exit 1

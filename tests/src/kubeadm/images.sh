#!/bin/bash
# Makes the files of the lab's own images, each in a directory under images/.
set -euo pipefail

# copy ROOT FILE...: the files and the libraries that they load, under their own paths.
copy() {
    { ldd "${@:2}" 2>/dev/null || true; } | awk '/^\t/' | grep -o '/[^ ]*' | sort -u |
        xargs cp --parents --dereference --target-directory "$1" "${@:2}"
}

for root in images/{pause,echo,kube-proxy}; do
    mkdir -p "$root"/{bin,usr/local/bin}
    cp "$(command -v busybox)" "$root/bin"
    chroot "$root" /bin/busybox --install -s /bin
done

lab=$(realpath "$(command -v proxyshift-lab)")
copy images/echo "$lab"
mv "images/echo$lab" images/echo/usr/local/bin/proxyshift-lab

cp "$(command -v kube-proxy)" images/kube-proxy/usr/local/bin
copy images/kube-proxy /usr/sbin/{nft,ipset,xtables-nft-multi} /usr/lib/*/xtables/* /etc/protocols
for name in ip{,6}tables{,-save,-restore}; do
    ln -s xtables-nft-multi "images/kube-proxy/usr/sbin/$name"
done

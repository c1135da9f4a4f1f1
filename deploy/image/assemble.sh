#!/bin/bash
# Copies proxyshift, legacy iptables, a shell and nsenter for --exec, and what they load from this Debian system into the directory $1.
# $2 is the proxyshift to take, if not /usr/bin/proxyshift.
set -euo pipefail
image=$1
binary=${2:-/usr/bin/proxyshift}

packaged=(/usr/sbin/xtables-legacy-multi /usr/bin/dash /usr/bin/nsenter)
# Every iptables extension, since a rule may name any; not those of arptables and ebtables.
extensions=(/usr/lib/*/xtables/lib{xt,ipt,ip6t}_*.so)
mapfile -t libraries < <(ldd "$binary" "${packaged[@]}" "${extensions[@]}" | awk '/^\t/' | grep -o '/[^ ]*' | sort -u)

mkdir -p "$image/run" "$image/var/lib/dpkg/status.d"
cp --parents --dereference "${packaged[@]}" "${libraries[@]}" /etc/protocols /etc/os-release "$image"
cp --dereference "$binary" "$image/usr/bin/proxyshift"
cp --parents --no-dereference "${extensions[@]}" "$image"
for name in ip{,6}tables-legacy-{save,restore}; do
    ln -s xtables-legacy-multi "$image/usr/sbin/$name"
done
ln -s dash "$image/usr/bin/sh"

# Each package's licence, and the record by which vulnerability scanners know its version.
for file in "${packaged[@]}" /etc/protocols "${libraries[@]}"; do
    dpkg-query --search "*${file#/usr}"
done | awk -F: '!/^diversion/ {print $1}' | sort -u | while read -r package; do
    dpkg-query --status "$package" >"$image/var/lib/dpkg/status.d/$package"
    cp --parents --dereference "/usr/share/doc/$package/copyright" "$image"
done
cp --parents --recursive /usr/share/common-licenses "$image"

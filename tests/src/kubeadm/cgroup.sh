#!/bin/bash
# cgroup.sh NAME COMMAND...: runs COMMAND in a new cgroup NAME (lab/node) of every hierarchy, seen as the root.
# Needs a mount namespace of its own. The world's supervisor removes the cgroups.
set -euo pipefail
name=$1
mount -t tmpfs cgroup /sys/fs/cgroup

if grep -qv '^0::' /proc/self/cgroup; then
    while IFS=: read -r _ controllers path; do
        [[ -n $controllers ]] || continue
        group=/sys/fs/cgroup/${controllers#name=}
        mount --mkdir -t cgroup -o "$controllers" cgroup "$group"
        # Below the caller's own, so that its limits hold.
        group+=${path%/}
        for part in "${name%/*}" "${name#*/}"; do
            group+=/$part
            mkdir -p "$group"
            if [[ $controllers == *cpuset* ]]; then
                for file in cpus mems; do cat "$group/../cpuset.$file" >"$group/cpuset.$file"; done
            fi
        done
        echo $$ >"$group/cgroup.procs"
    done <<<"$(cat /proc/self/cgroup)"
else
    # Version 2 gives controllers only to the children of a cgroup without processes, or of the root.
    mount -t cgroup2 cgroup /sys/fs/cgroup
    group=/sys/fs/cgroup/$name
    mkdir -p "$group"
    sed 's/[^ ]\+/+&/g' "$group/../cgroup.controllers" >"$group/../cgroup.subtree_control"
    echo $$ >"$group/cgroup.procs"
fi
exec unshare --cgroup "${@:2}"

#!/bin/sh
# Prints the workspace's version. Fails unless the chart has it too, and so has the tag $1 if one is given.
set -eu
cd "$(dirname "$0")/../.."

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)

agree() {
    [ "$2" = "$3" ] && return
    printf 'version.sh: %s is "%s", but Cargo.toml asks for "%s"\n' "$1" "$2" "$3" >&2
    exit 1
}

agree "the tag" "${1-v$version}" "v$version"
for key in version appVersion; do
    agree "the chart's $key" "$(sed -n "s/^$key: //p" deploy/chart/Chart.yaml | tr -d '"')" "$version"
done
echo "$version"

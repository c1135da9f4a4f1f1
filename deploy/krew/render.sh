#!/bin/sh
# Prints the krew manifest for the archives in DIST_DIR, which will be served under BASE_URL.
set -eu

fail() {
    printf 'render.sh: %s\n' "$2" >&2
    exit "$1"
}

[ $# -eq 2 ] || fail 2 "usage: render.sh BASE_URL DIST_DIR"
base=${1%/} dist=$2
case $base in
    *[!A-Za-z0-9:/._~%+=-]*) fail 2 "BASE_URL may hold only letters, digits and :/._~%+=-" ;;
    http://?* | https://?*) ;;
    *) fail 2 "BASE_URL must start with https:// or http://" ;;
esac

template=$(dirname "$0")/proxyshift.yaml
version=$("$(dirname "$0")/../release/version.sh")
platforms=$(sed -n 's/.*@SHA256 \(.*\)@.*/\1/p' "$template")
script="1d; s|@BASE_URL@|$base|; s|@VERSION@|$version|"
for platform in $platforms; do
    archive=$dist/kubectl-proxyshift-v$version-$platform.tar.gz
    program=kubectl-proxyshift
    case $platform in windows-*) program=$program.exe ;; esac
    [ -f "$archive" ] || fail 1 "$archive is missing"
    tar -tzf - <"$archive" | grep -Fxq -e "$program" -e "./$program" || fail 1 "$archive has no $program at its top"
    sum=$(sha256sum <"$archive")
    script="$script; s|@SHA256 $platform@|${sum%% *}|"
done
sed "$script" "$template"

#!/bin/sh
# Adds to the plugin's archives in DIST_DIR: a chart and a manifest that name IMAGE, the krew manifest, and checksums.
# DIST_DIR will be served under BASE_URL. $HELM names another helm.
set -eu

fail() {
    printf 'package.sh: %s\n' "$1" >&2
    exit 2
}

[ $# -eq 3 ] || fail "usage: package.sh IMAGE BASE_URL DIST_DIR"
image=$1 base=$2 dist=$3 deploy=$(dirname "$0")/..
case /$image in
    / | *[!a-z0-9:/._-]*) fail "IMAGE may hold only small letters, digits and :/._-" ;;
esac
case ${image##*/} in
    *:*) fail "IMAGE must have no tag" ;;
esac

copy=$(mktemp -d)
trap 'rm -r "$copy"' EXIT
"$deploy/krew/render.sh" "$base" "$dist" >"$copy/krew.yaml"
mv "$copy/krew.yaml" "$dist"

cp -R "$deploy/chart" "$deploy/manifest.sh" "$copy"
sed -e '/# Build it with/d' -e "s|^  repository: proxyshift\$|  repository: $image|" \
    "$deploy/chart/values.yaml" >"$copy/chart/values.yaml"
"${HELM:-helm}" package "$copy/chart" --destination "$dist" >&2
"$copy/manifest.sh" >"$dist/proxyshift.yaml"

cd "$dist"
sha256sum -- *.tar.gz *.tgz *.yaml >SHA256SUMS

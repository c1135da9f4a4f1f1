# List the recipes
default:
    @just --list

# Build target/release/proxyshift
build:
    cargo build --release --locked --package proxyshift

# Run every test; needs root
test *args:
    cargo lab test {{ args }}

# Run the tests that need no privileges
unit:
    cargo test --workspace

# Show a cleanup beside real kube-proxy; needs root
demo:
    cargo lab demo

# Format the code
fmt:
    cargo fmt --all

# Check formatting and lints
lint:
    cargo fmt --all --check
    cargo clippy --workspace --all-targets -- -D warnings
    git ls-files -z '*.sh' .ci/run fuzz/run | xargs -0 shellcheck

# Check the dependencies' licences, sources and advisories
deny *checks:
    cargo deny check {{ checks }}

# Build the image with docker, podman or buildah
image tag="proxyshift:0.1.0" engine="docker" *args:
    {{ engine }} build --tag {{ tag }} {{ args }} .

# Render deploy/proxyshift.yaml from the chart; needs helm
manifest:
    manifest=$(deploy/manifest.sh) && printf '%s\n' "$manifest" >deploy/proxyshift.yaml

# Write the manual's generated parts again
manual:
    UPDATE_MANUAL=1 cargo lab test --e2e manual::the_reference

# Run what CI runs
ci:
    .ci/run

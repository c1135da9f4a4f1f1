# docs/release.md lists the variables and the secret that this needs.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  IMAGE: ${{ vars.IMAGE_REPOSITORY }}
  REGISTRY_USERNAME: ${{ vars.REGISTRY_USERNAME }}

jobs:
  version:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: check
        run: |
          : "${IMAGE:?set the repository variable IMAGE_REPOSITORY}"
          : "${REGISTRY_USERNAME:?set the repository variable REGISTRY_USERNAME}"
          version=$(deploy/release/version.sh "$GITHUB_REF_NAME")
          echo "version=$version" >>"$GITHUB_OUTPUT"

  test:
    needs: version
    uses: ./.github/workflows/ci.yaml

  plugin:
    needs: version
    strategy:
      matrix:
        # Those of deploy/krew/proxyshift.yaml. With musl, one program runs on every Linux.
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {platform: darwin-amd64, runner: macos-15, target: x86_64-apple-darwin}
          - {platform: darwin-arm64, runner: macos-15, target: aarch64-apple-darwin}
          - {platform: windows-amd64, runner: windows-2025, target: x86_64-pc-windows-msvc, suffix: .exe}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      TARGET: ${{ matrix.target }}
      PROGRAM: kubectl-proxyshift${{ matrix.suffix }}
      ARCHIVE: kubectl-proxyshift-v${{ needs.version.outputs.version }}-${{ matrix.platform }}.tar.gz
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends musl-tools
          echo "CC_${TARGET//-/_}=musl-gcc" >>"$GITHUB_ENV"
      - run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET" --no-self-update
          cargo build --release --locked --package kubectl-proxyshift --target "$TARGET"
          tar -czf "$ARCHIVE" LICENSE -C "target/$TARGET/release" "$PROGRAM"
      - uses: actions/upload-artifact@v4
        with:
          name: plugin-${{ matrix.platform }}
          path: ${{ env.ARCHIVE }}
          if-no-files-found: error

  image:
    needs: version
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      VERSION: ${{ needs.version.outputs.version }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: |
          tag=$IMAGE:$VERSION-$ARCH
          docker build --tag "$tag" \
            --label "org.opencontainers.image.version=$VERSION" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          test "$(docker run --rm "$tag" --version)" = "proxyshift $VERSION"
          docker run --rm --entrypoint iptables-legacy-restore "$tag" --version
          docker save --output "$ARCH.tar" "$tag"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: ${{ matrix.arch }}.tar
          if-no-files-found: error

  # The only job that can publish. It compiles nothing, so no dependency's build script sees a credential.
  publish:
    needs: [version, test, plugin, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    env:
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with: {pattern: plugin-*, path: dist, merge-multiple: true}
      - uses: actions/download-artifact@v5
        with: {pattern: image-*, path: images, merge-multiple: true}
      - name: Make the chart, the manifests and the checksums
        run: deploy/release/package.sh "$IMAGE" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/v$VERSION" dist
      - name: Push the image
        env:
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USERNAME" --password-stdin <<<"$REGISTRY_PASSWORD"
          for arch in amd64 arm64; do
            docker load --input "images/$arch.tar"
            docker push "$IMAGE:$VERSION-$arch"
          done
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION"-{amd64,arm64}
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "v$VERSION" --draft --verify-tag --generate-notes --notes "The image is \`$IMAGE:$VERSION\`." dist/*

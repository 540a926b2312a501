# On a tag such as v0.1.0: publishes the image, the OLM bundle and catalog, and a release with
# the binaries, install.yaml and the chart, all under the repository in which it runs.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/setup-buildx-action@v3
      # buildah reads Docker's credentials too.
      - uses: docker/login-action@v3
        with: {registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}"}
      - run: rustup toolchain install 1.95 --target aarch64-unknown-linux-gnu && rustup override set 1.95
      - run: sudo apt-get update && sudo apt-get install --yes buildah debian-archive-keyring dpkg-dev mmdebstrap
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          version=${GITHUB_REF_NAME#v}
          repository=ghcr.io/${GITHUB_REPOSITORY,,}
          image=$repository:$version
          make image IMAGE="$image" ARCH="amd64 arm64"
          mkdir dist && cp target/image/moorline-linux-* dist/
          test "$(docker run --rm "$image" --version)" = "moorline $version"
          dist/moorline-linux-amd64 manifests --image "$image"
          for part in bundle catalog; do
            docker buildx build --platform linux/amd64,linux/arm64 --push --tag "$repository-$part:$version" "config/olm/$part"
          done
          sed -i "s|repository: \"\"|repository: $repository|" config/helm/moorline/values.yaml
          helm package config/helm/moorline --destination dist
          cp config/install.yaml dist/
          (cd dist && sha256sum -- * >../SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/* SHA256SUMS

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

  build:
    needs: test
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with: {registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}"}
      - name: Build and push the image
        run: |
          version=${GITHUB_REF_NAME#v}
          image=ghcr.io/${GITHUB_REPOSITORY,,}:$version-$ARCH
          docker build --tag "$image" .
          test "$(docker run --rm "$image" --version)" = "moorline $version"
          docker push "$image"
          docker cp "$(docker create "$image"):/usr/local/bin/moorline" "moorline-linux-$ARCH"
      - uses: actions/upload-artifact@v4
        with: {name: "binary-${{ matrix.arch }}", path: "moorline-linux-*"}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - uses: docker/login-action@v3
        with: {registry: ghcr.io, username: "${{ github.actor }}", password: "${{ github.token }}"}
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          version=${GITHUB_REF_NAME#v}
          repository=ghcr.io/${GITHUB_REPOSITORY,,}
          image=$repository:$version
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          docker run --rm --user "$(id -u)" --volume "$PWD:/project" "$image" manifests --dir /project --image "$image"
          for part in bundle catalog; do
            docker build --tag "$repository-$part:$version" "config/olm/$part"
            docker push "$repository-$part:$version"
          done
          sed -i "s|repository: \"\"|repository: $repository|" config/helm/moorline/values.yaml
          helm package config/helm/moorline --destination dist
          cp config/install.yaml dist/
          (cd dist && sha256sum -- * >../SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/* SHA256SUMS

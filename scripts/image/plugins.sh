#!/usr/bin/env bash
# plugins.sh ARCH FOLDER: builds the CNI plugins that the agent copies to hosts. Debian's own builds need a recent
# glibc, so this links Debian's source statically.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

tools=$cache/go-$debian_release
if [ ! -d "$tools" ]; then
  say "Getting Go and the source of the CNI plugins from Debian"
  rm -rf "$tools.new"
  # shellcheck disable=SC2016 # mmdebstrap expands these.
  debian_files "$tools.new" --include=golang-go,golang-github-containernetworking-plugins-dev \
    --include=golang-github-networkplumbing-go-nft-dev,golang-github-mattn-go-shellwords-dev \
    --setup-hook='sed -i "p; s/^deb /deb-src /" "$1/etc/apt/sources.list"' \
    --extract-hook='mkdir "$1/source" && cd "$1/source" &&
      APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq -o APT::Sandbox::User=root source containernetworking-plugins >/dev/null'
  package=$tools.new/usr/share/gocode/src/github.com/containernetworking/plugins
  rm -r "$package"
  mv "$tools.new"/source/*/ "$package"
  mv "$tools.new" "$tools"
fi

say "Building the CNI plugins for $1"
mkdir -p "$2"
output=$(cd "$2" && pwd)
go_root=$(echo "$tools"/usr/lib/go-*)
cd "$tools/usr/share/gocode/src/github.com/containernetworking/plugins/plugins"
CGO_ENABLED=0 GOOS=linux GOARCH=$1 GO111MODULE=off GOENV=off GOFLAGS='' GOTOOLCHAIN=local GOROOT=$go_root \
  GOPATH=$tools/usr/share/gocode GOCACHE=$tools/build-cache "$go_root/bin/go" build -trimpath -buildvcs=false \
  -ldflags='-s -w' -o "$output/" ./main/bridge ./main/loopback ./ipam/host-local ./meta/portmap
"$root/scripts/image/portable.sh" "$output"/*

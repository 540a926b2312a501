#!/usr/bin/env bash
# contents.sh ARCH FOLDER: writes every file of the image into a new folder. `make image` and the Dockerfile both use
# it. MOORLINE_BINARY names a binary to use in place of a release build.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

arch=$1 contents=$2
base=$cache/image-base-$debian_release-$arch
# The files are fetched again after a day, so that a new image has Debian's security updates.
if [ -z "$(find "$base.done" -mtime -1 2>/dev/null)" ]; then
  say "Getting nftables, iptables and the CA certificates for $arch from Debian"
  rm -rf "$base" "$base.done"
  debian_files "$base" --architectures="$arch" --include=base-files,ca-certificates,iptables,netbase,nftables
  # No package is configured, so that no program of the other architecture has to run. This does what their scripts do.
  mkdir -p "$base/etc/ssl/certs"
  cat "$base"/usr/share/ca-certificates/mozilla/*.crt >"$base/etc/ssl/certs/ca-certificates.crt"
  for program in iptables ip6tables; do ln -s xtables-nft-multi "$base/usr/sbin/$program"; done
  # Image scanners read the packages' versions from here.
  for package in "$base"/var/cache/apt/archives/*.deb; do
    dpkg-deb --field "$package"
    printf 'Status: install ok installed\n\n'
  done >"$base/var/lib/dpkg/status"
  rm -rf "$base"/{var/cache,var/lib/apt,etc/apt,usr/share/{man,locale}} "$base"/usr/lib/*/gconv
  rm -rf "${base:?}"/dev/* "$base"/etc/{hostname,resolv.conf}
  echo 'hosts: files dns' >"$base/etc/nsswitch.conf"
  "$root/scripts/image/plugins.sh" "$arch" "$base/usr/lib/moorline/cni"
  touch "$base.done"
fi

binary=${MOORLINE_BINARY:-$("$root/scripts/image/binary.sh" "$arch")}
mkdir "$contents"
cp -a "$base/." "$contents"
install -D -m 755 "$binary" "$contents/usr/local/bin/moorline"
install -D -m 644 "$root/LICENSE" "$contents/usr/share/doc/moorline/LICENSE"

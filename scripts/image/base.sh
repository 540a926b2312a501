#!/usr/bin/env bash
# base.sh ARCH: gets all of the image's files except Moorline's own, and prints their folder.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

# The image runs as another user than the one that owns its files.
umask 022
arch=$1
# One folder down, because the tests run whatever they find in .cache/*/bin.
base=$cache/image/base-$debian_release-$arch
printf '%s\n' "$base"
# The files are fetched again after a day, so that a new image has Debian's security updates. OFFLINE prevents that.
[ -e "$base.done" ] && [ -n "${OFFLINE:-}$(find "$base.done" -mtime -1)" ] && exit 0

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

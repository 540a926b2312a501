#!/usr/bin/env bash
# Builds the image without a Docker engine, as the OCI archive $OUTPUT/moorline.tar, and pushes it to $IMAGE if that is
# set. ARCH lists the architectures. PUSH_FLAGS are passed to `buildah manifest push`, such as --tls-verify=false.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

missing=()
for pair in mmdebstrap=mmdebstrap dpkg-source=dpkg-dev buildah=buildah readelf=binutils; do
  have "${pair%%=*}" || missing+=("${pair#*=}")
done
[ ${#missing[@]} -eq 0 ] || fail "Run \`sudo apt-get install ${missing[*]}\`, or build with \`docker build .\` instead."

version=$(sed -n '0,/^version/s/^version = "\(.*\)"/\1/p' "$root/Cargo.toml")
read -ra architectures <<<"${ARCH:-$(dpkg --print-architecture)}"
read -ra push_flags <<<"${PUSH_FLAGS:-}"
output=${OUTPUT:-$root/target/image}
mkdir -p "$output"
output=$(cd "$output" && pwd)
work=$(mktemp -d)
trap 'buildah rm --all >/dev/null; chmod -R u+w "$work"; rm -rf "$work"' EXIT

# Its own storage keeps buildah from needing an overlay file system, and from touching the user's images.
buildah() { command buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs "$@"; }

# Only the Dockerfile's last stage runs. The stage before it would run contents.sh in a container.
sed -n '/^FROM scratch/,$p' "$root/Dockerfile" >"$work/Dockerfile"
mkdir "$work/empty"
for arch in "${architectures[@]}"; do
  mkdir "$work/$arch"
  "$root/scripts/image/contents.sh" "$arch" "$work/$arch/contents"
  cp "$work/$arch/contents/usr/local/bin/moorline" "$output/moorline-linux-$arch"
  [ "$arch" != "$(dpkg --print-architecture)" ] || ln -sf "moorline-linux-$arch" "$output/moorline"
  say "Packing the image for $arch"
  buildah build --quiet --isolation=chroot --platform="linux/$arch" --build-context="build=$work/$arch" \
    --manifest=moorline --file="$work/Dockerfile" "$work/empty" >/dev/null
done

rm -f "$output/moorline.tar"
buildah manifest push --quiet --all moorline "oci-archive:$output/moorline.tar:${IMAGE:-localhost/moorline:$version}"
say "Wrote $output/moorline.tar, and the binary for each architecture beside it."
[ -n "${IMAGE:-}" ] || exit 0
buildah manifest push --quiet --all "${push_flags[@]}" moorline "docker://$IMAGE" ||
  fail "Could not push $IMAGE. Log in with \`buildah login\`; for a registry without TLS, set PUSH_FLAGS=--tls-verify=false."
say "Pushed $IMAGE. Install it with: $output/moorline install --image $IMAGE"

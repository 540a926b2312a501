#!/usr/bin/env bash
# Upgrades from each release in tests/fixtures to the working tree, as root. docs/compatibility.md has the settings.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
cd "$root"

fail() {
  say "$*"
  exit 2
}

# export_source VERSION FOLDER: extracts the release's source, from its tag or from the commit that its fixtures name.
export_source() {
  local commit=v$1
  [ -d "$2" ] && return
  [ ! -f "tests/fixtures/$1/commit" ] || commit=$(cat "tests/fixtures/$1/commit")
  git cat-file -e "$commit^{commit}" 2>/dev/null ||
    fail "This clone lacks $commit, which is release $1. Run: git fetch --tags --unshallow"
  rm -rf "$2.partial"
  mkdir -p "$2.partial"
  git archive "$commit" | tar -x -C "$2.partial"
  mv "$2.partial" "$2"
}

# build SOURCE BINARY: makes a debug build in a separate target folder, so as not to replace the working tree's binary.
build() {
  local ours=${CARGO_TARGET_DIR:-target}/debug target=$1/target
  [ -x "$2" ] && return
  say "Building the release in $1"
  if [ ! -d "$target" ]; then
    mkdir -p "$target/debug"
    # Lets Cargo reuse unchanged dependencies. The posix format keeps the exact modification times that Cargo compares.
    tar -c --format=posix -C "$ours" --exclude='*moorline*' --exclude='cluster-*' --exclude='system-*' \
      .fingerprint build deps | tar -x -C "$target/debug"
  fi
  # The examples turn on the same features of the dependencies as the tests do.
  (cd "$1" && CARGO_TARGET_DIR=$target cargo build --locked --bins --examples)
  mv "$target/debug/moorline" "$2"
  rm -rf "$target"
}

[ "$(uname -s)" = Linux ] || fail "The upgrade test makes network namespaces, so it runs on Linux only."
[ "$(id -u)" = 0 ] || fail "The upgrade test makes network namespaces, so run it as root."
releases=()
for folder in tests/fixtures/${RELEASE:-*}/; do
  [ -d "$folder" ] || fail "There is no release $RELEASE. The folders in tests/fixtures name them."
  releases+=("$(basename "$folder")")
done
if [ -n "${RELEASE_BINARY:-}" ]; then
  [ -x "$RELEASE_BINARY" ] || fail "RELEASE_BINARY is $RELEASE_BINARY, which is not executable."
  [ "${#releases[@]}" = 1 ] || fail "Say with RELEASE which release RELEASE_BINARY is."
fi

cargo test --locked --test system --no-run
for release in "${releases[@]}"; do
  source=$cache/releases/$release/source
  binary=${RELEASE_BINARY:-$cache/releases/$release/moorline}
  export_source "$release" "$source"
  build "$source" "$binary"
  say "Upgrading from $release"
  # Under CI=true a missing program is a failure, not a skip.
  CI=true MOORLINE_RELEASE_SOURCE=$source MOORLINE_RELEASE_BINARY=$(realpath "$binary") \
    cargo test --locked --test system -- upgrade::rolling:: --ignored --nocapture
  [ "$release" != 0.1.0 ] || CI=true MOORLINE_RELEASE_BINARY=$(realpath "$binary") \
    cargo test --locked --test cluster -- offline_a_neighbour_speaks
done

#!/usr/bin/env bash
# binary.sh ARCH: builds the release binary for amd64 or arm64 on any Linux machine, and prints its path.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

case "$1" in
  amd64) target=x86_64-unknown-linux-gnu ;;
  arm64) target=aarch64-unknown-linux-gnu ;;
  *) fail "Moorline is built for amd64 and arm64, not for $1." ;;
esac
[ -d "$(rustc --print target-libdir --target "$target")" ] || [ -n "${CARGO_UNSTABLE_BUILD_STD:-}" ] ||
  fail "Rust lacks the standard library for $1. Run: rustup target add $target"

# Zig is the C compiler and the linker, because it can link against an older glibc than the machine's own.
pip_env zig cargo-zigbuild==0.24.1 ziglang==0.14.1 ||
  fail "Could not install Zig with pip. Python must be able to make a virtual environment (Debian: python3-venv)."
say "Building the binary for $1. The first build takes about 15 minutes of CPU time."
cd "$root"
PATH=$cache/zig/bin:$PATH cargo zigbuild --locked --release --bin moorline --target "$target.$oldest_glibc" >&2
binary=${CARGO_TARGET_DIR:-$root/target}/$target/release/moorline
scripts/image/portable.sh "$binary"
printf '%s\n' "$binary"

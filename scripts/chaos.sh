#!/usr/bin/env bash
# Runs the chaos test once for each seed, as root. docs/testing.md has the settings.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
cd "$root"

export CHAOS_SECONDS=${CHAOS_SECONDS:-30}
jobs=${CHAOS_JOBS:-2}
logs=target/chaos

fail() {
  say "$*"
  exit 2
}

[[ $CHAOS_SECONDS =~ ^[1-9][0-9]*$ && $jobs =~ ^[1-9][0-9]*$ ]] ||
  fail "CHAOS_SECONDS and CHAOS_JOBS must be whole numbers above 0."
seeds=()
IFS=', ' read -ra ranges <<<"${CHAOS_SEEDS:-1..30}"
for range in "${ranges[@]}"; do
  [[ $range =~ ^([0-9]+)(\.\.([0-9]+))?$ ]] || fail "CHAOS_SEEDS is not understood. Write it like 7, 1..30 or 3,8..10."
  mapfile -t -O "${#seeds[@]}" seeds < <(seq "${BASH_REMATCH[1]}" "${BASH_REMATCH[3]:-${BASH_REMATCH[1]}}")
done
[ "${#seeds[@]}" -gt 0 ] || fail "CHAOS_SEEDS names no seed. Put the lower end of a range first."
[ "$(id -u)" = 0 ] || fail "The chaos run makes network namespaces, so run it as root."

binary=$(cargo test --locked --test system --no-run --message-format json-render-diagnostics |
  sed -n 's/.*"executable":"\([^"]*\/system-[^"]*\)".*/\1/p')
mkdir -p "$logs"
# Some seeds upgrade from the latest release, whose binary `make upgrade-test` leaves here.
release=$cache/releases/$(find tests/fixtures -mindepth 1 -maxdepth 1 -type d -printf '%f\n' | sort -V | tail -n 1)/moorline
[ ! -x "$release" ] || export MOORLINE_RELEASE_BINARY=${MOORLINE_RELEASE_BINARY:-$release}

run_seed() {
  # The limit covers the set-up and the waits for the cluster to converge.
  local log=$logs/seed-$1.log limit=$((CHAOS_SECONDS + 540)) scratch status=0
  scratch=$(mktemp -d)
  # Under CI=true a missing program is a failure, not a skip.
  CI=true RUST_BACKTRACE=0 TMPDIR=$scratch CHAOS_SEED=$1 \
    timeout --foreground "$limit" "$binary" chaos:: --nocapture >"$log" 2>&1 || status=$?
  rm -rf "$scratch"
  case $status in
  0) grep "^seed $1: " "$log" && return ;;
  124) echo "seed $1 did not end within $limit s. On a busy machine, lower CHAOS_JOBS." ;;
  *) grep -A 20 -m 1 'panicked at' "$log" | cut -c -300 ;;
  esac
  echo "seed $1 FAILED; see $log, and run it again with CHAOS_SEEDS=$1 scripts/chaos.sh"
  return 1
}

export -f run_seed
export binary logs
# shellcheck disable=SC2016
printf '%s\n' "${seeds[@]}" | xargs -n 1 -P "$jobs" bash -c 'run_seed "$1"' chaos || exit 1
echo "All ${#seeds[@]} seeds passed."

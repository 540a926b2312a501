#!/usr/bin/env bash
# Runs the named benchmarks, or all. As root they run in their own network namespace, so that they can change routes.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

[ "$(uname -s)" = Linux ] || { say "The benchmarks read /proc, so they run on Linux only."; exit 1; }
for script in "$root"/scripts/setup/*.sh; do "$script"; done
debian_packages dnsperf=dnsperf iperf3=iperf3

# This workload needs real kubelets, which only the system tests can set up. Bytes do not depend on the build's profile.
if [ $# -eq 0 ] || [[ " $* " == *" idle "* ]]; then
  cargo test --locked --test system -- --ignored --nocapture sites::idle
  [ "$*" != idle ] || exit 0
fi
cargo bench --locked --bench peers --no-run
run=(cargo bench --frozen --quiet --bench peers -- "$@")
[ "$(id -u)" -eq 0 ] || exec "${run[@]}"
MOORLINE_BENCH_ISOLATED=1 exec unshare --net --mount-proc --pid --fork --kill-child \
  sh -c 'ip link set lo up && "$@"; exit $?' bench "${run[@]}"

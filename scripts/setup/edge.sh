#!/usr/bin/env bash
# Gets what the edge tests need: faketime, and for the tests that run as root, CoreDNS and the nft that kube-proxy calls.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

[ "$(uname -s)" = Linux ] || exit 0
debian_packages faketime=faketime
[ "$(id -u)" -eq 0 ] || exit 0
have coredns || conda_env coredns coredns || say "The test of a whole edge node will be skipped until coredns is on PATH."
debian_packages nft=nftables

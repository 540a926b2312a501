#!/usr/bin/env bash
# Gets what the tests of the pod network need. They run on Linux only.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

[ "$(uname -s)" = Linux ] || exit 0
debian_packages ip=iproute2 nft=nftables iptables=iptables ping=iputils-ping \
  nsenter=util-linux unshare=util-linux setpriv=util-linux mount=mount tcpdump=tcpdump wg=wireguard-tools \
  wireguard-go=wireguard-go microsocks=microsocks
unconfine tcpdump
conda_env cni cni-plugins || say "Could not get the CNI plugins from conda-forge, so the tests that need them will be skipped."

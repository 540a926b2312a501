#!/usr/bin/env bash
# Gets what the tests of the chart, the alert rules, proxies and kubeconfigs need.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

have helm || conda_env helm kubernetes-helm || say "The tests of the chart will be skipped until helm is on PATH."
debian_packages promtool=prometheus tinyproxy=tinyproxy-bin microsocks=microsocks openssl=openssl

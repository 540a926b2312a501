#!/usr/bin/env bash
# Gets the servers that the DNS providers are tested against: BIND, Knot, PowerDNS, Consul, and moto for Route 53.
# CoreDNS and Zonemaster are clients of the built-in server.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

debian_packages named=bind9 knotd=knot pdns_server=pdns-backend-sqlite3 pdnsutil=pdns-server sqlite3=sqlite3 \
  zonemaster-cli=zonemaster-cli
unconfine named
have coredns || conda_env coredns coredns || say "Some checks will be skipped until coredns is on PATH."
have consul || conda_env consul consul || say "Some checks will be skipped until consul is on PATH."
pip_env moto "moto[route53]>=5,<6" flask flask-cors ||
  say "Some checks will be skipped until python3 can make a virtual environment (Debian: python3-venv)."

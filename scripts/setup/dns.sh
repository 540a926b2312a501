#!/usr/bin/env bash
# Gets the servers that the DNS providers are tested against: BIND, Knot, PowerDNS, Consul, and moto for Route 53.
# CoreDNS and Zonemaster are clients of the built-in server.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

moto_packages=("moto[route53]>=5,<6" flask flask-cors)

get_moto() {
  local prefix=$cache/moto
  [ "$(cat "$prefix/.packages" 2>/dev/null)" = "${moto_packages[*]}" ] && return
  say "Getting moto with pip"
  rm -rf "$prefix"
  python3 -m venv "$prefix" && "$prefix/bin/pip" install --quiet "${moto_packages[@]}" >&2 &&
    printf '%s\n' "${moto_packages[*]}" >"$prefix/.packages"
}

debian_packages named=bind9 knotd=knot pdns_server=pdns-backend-sqlite3 pdnsutil=pdns-server sqlite3=sqlite3 \
  zonemaster-cli=zonemaster-cli
have coredns || conda_env coredns coredns || say "Some checks will be skipped until coredns is on PATH."
have consul || conda_env consul consul || say "Some checks will be skipped until consul is on PATH."
get_moto || say "Some checks will be skipped until python3 can make a virtual environment (Debian: python3-venv)."

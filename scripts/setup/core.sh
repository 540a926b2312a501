#!/usr/bin/env bash
# Gets the programs that every cluster test needs.
set -euo pipefail
"$(dirname "$0")/../control-plane.sh" >/dev/null

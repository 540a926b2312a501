#!/usr/bin/env bash
# portable.sh PROGRAM...: fails unless each program starts on a host with the oldest supported glibc and nothing else.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

for program in "$@"; do
  dynamic=$(LC_ALL=C readelf --wide --dynamic --version-info "$program")
  library=$(sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p' <<<"$dynamic" |
    grep -Ev '^(lib(c|m|dl|pthread|rt|util)|ld-linux.*)\.so' || true)
  [ -z "$library" ] || fail "$program needs $library, which a host may lack."
  newest=$({ echo "$oldest_glibc"; sed -n 's/.*Name: GLIBC_\([^ ]*\).*/\1/p' <<<"$dynamic"; } | sort -V | tail -n 1)
  [ "$newest" = "$oldest_glibc" ] || fail "$program needs glibc $newest, but must start on $oldest_glibc."
done

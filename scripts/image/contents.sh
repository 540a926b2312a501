#!/usr/bin/env bash
# contents.sh ARCH FOLDER: writes every file of the image into a new folder. `make image` and the Dockerfile both use
# it. MOORLINE_BINARY names a binary to use in place of a release build.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

# The image runs as another user than the one that owns its files.
umask 022
arch=$1 contents=$2
base=$("$root/scripts/image/base.sh" "$arch")
binary=${MOORLINE_BINARY:-$("$root/scripts/image/binary.sh" "$arch")}
mkdir "$contents"
cp -a "$base/." "$contents"
install -D -m 755 "$binary" "$contents/usr/local/bin/moorline"
install -D -m 644 "$root/LICENSE" "$contents/usr/share/doc/moorline/LICENSE"

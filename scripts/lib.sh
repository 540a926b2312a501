# shellcheck shell=bash
# Shared by the scripts that fetch programs. Everything except Debian's packages goes into .cache/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=$root/.cache
# The image's files come from this release of Debian.
debian_release=trixie
# That of RHEL 8 and Debian 10.
# shellcheck disable=SC2034 # The scripts in image/ use it.
oldest_glibc=2.28

say() { printf '%s\n' "$*" >&2; }

fail() {
  say "$*"
  exit 1
}

have() { PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null; }

# conda_env NAME PACKAGE...: installs conda-forge packages into .cache/NAME, once.
conda_env() {
  local prefix=$cache/$1 tool
  shift
  [ "$(cat "$prefix/.packages" 2>/dev/null)" = "$*" ] && return
  for tool in micromamba mamba conda; do
    have "$tool" || continue
    say "Getting $* from conda-forge with $tool"
    rm -rf "$prefix"
    if "$tool" create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2; then
      printf '%s\n' "$*" >"$prefix/.packages"
      return
    fi
  done
  return 1
}

# pip_env NAME PACKAGE...: installs Python packages into the virtual environment .cache/NAME, once.
pip_env() {
  local prefix=$cache/$1
  shift
  [ "$(cat "$prefix/.packages" 2>/dev/null)" = "$*" ] && return
  say "Getting $* with pip"
  rm -rf "$prefix"
  python3 -m venv "$prefix" && "$prefix/bin/pip" install --quiet "$@" >&2 && printf '%s\n' "$*" >"$prefix/.packages"
}

# debian_files FOLDER FLAG...: unpacks Debian packages into a new folder with mmdebstrap. This needs no root.
debian_files() {
  local folder=$1
  shift
  mkdir -p "$(dirname "$folder")"
  mmdebstrap --quiet --mode=chrootless --variant=extract --skip=check/chrootless,check/qemu,cleanup/apt/cache "$@" \
    "$debian_release" "$folder" >&2
}

# debian_packages PROGRAM=PACKAGE...: installs the packages of missing programs. Outside CI it only names them.
debian_packages() {
  local pair missing=() as_root=()
  for pair in "$@"; do
    have "${pair%%=*}" || missing+=("${pair#*=}")
  done
  [ ${#missing[@]} -eq 0 ] && return
  if [ "${CI:-}" != true ]; then
    say "Some checks will be skipped until you run: sudo apt-get install ${missing[*]}"
    return
  fi
  [ "$(id -u)" -eq 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# unconfine PROGRAM: has the tests run a copy of the program. AppArmor confines it by its path, and its profile
# forbids the temporary folders that tests use.
unconfine() {
  local installed
  installed=$(PATH=$PATH:/usr/sbin:/sbin command -v "$1") || return 0
  cmp -s "$installed" "$cache/unconfined/bin/$1" && return
  mkdir -p "$cache/unconfined/bin"
  install "$installed" "$cache/unconfined/bin/$1"
}

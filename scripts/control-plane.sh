#!/usr/bin/env bash
# Finds or fetches etcd, kube-apiserver and kubectl, and prints the search path that holds them.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

envtest_version=v1.34.1

# Prints the search path and ends the script, if all three programs are in it.
exit_if_complete() {
  local program
  for program in etcd kube-apiserver kubectl; do
    PATH=$1 command -v "$program" >/dev/null || return 0
  done
  printf '%s\n' "$1"
  exit 0
}

fetch_envtest() {
  local platform checksum archive=$cache/envtest.tar.gz sha512=(sha512sum)
  case "$(uname -s)-$(uname -m)" in
    Linux-x86_64)
      platform=linux-amd64
      checksum=c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd
      ;;
    Linux-aarch64)
      platform=linux-arm64
      checksum=bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903
      ;;
    Darwin-arm64)
      platform=darwin-arm64
      checksum=43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809
      ;;
    Darwin-x86_64)
      platform=darwin-amd64
      checksum=d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0
      ;;
    *) return 1 ;;
  esac
  have sha512sum || sha512=(shasum -a 512)
  say "Getting the envtest $envtest_version archive"
  mkdir -p "$cache/envtest/bin"
  curl --fail --location --progress-bar --connect-timeout 15 --output "$archive" \
    "https://github.com/kubernetes-sigs/controller-tools/releases/download/envtest-$envtest_version/envtest-$envtest_version-$platform.tar.gz" ||
    return 1
  if [ "$("${sha512[@]}" "$archive" | cut -d ' ' -f 1)" != "$checksum" ]; then
    say "The archive's SHA-512 is not the expected one, so it is not used."
    rm -f "$archive"
    return 1
  fi
  tar -xzf "$archive" -C "$cache/envtest/bin" --strip-components 2 && rm "$archive"
}

if [ -n "${KUBEBUILDER_ASSETS:-}" ]; then
  exit_if_complete "$KUBEBUILDER_ASSETS:$PATH"
  say "KUBEBUILDER_ASSETS lacks etcd, kube-apiserver or kubectl; looking elsewhere."
fi
exit_if_complete "$PATH"
exit_if_complete "$cache/envtest/bin"
conda_env kubernetes kubernetes-server=1.34 kubernetes-client=1.34 etcd && exit_if_complete "$cache/kubernetes/bin"
fetch_envtest && exit_if_complete "$cache/envtest/bin"

say "Could not get etcd, kube-apiserver and kubectl. Do one of these, then try again:
  - install micromamba, mamba or conda, and let it reach conda-forge;
  - install curl, and let it reach github.com;
  - put etcd 3.4 or later, and kube-apiserver and kubectl 1.33 or later, on PATH or in \$KUBEBUILDER_ASSETS."
exit 1

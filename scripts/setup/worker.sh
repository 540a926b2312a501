#!/usr/bin/env bash
# Gets what the tests with real kubelets need. They run only as root, on Linux.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

[ "$(uname -s)" = Linux ] && [ "$(id -u)" -eq 0 ] || exit 0
have kubelet || conda_env kubernetes kubernetes-server=1.34 kubernetes-client=1.34 etcd ||
  say "The tests with real kubelets will be skipped until kubelet and kube-scheduler are on PATH."
debian_packages containerd=containerd runc=runc busybox=busybox-static iptables=iptables systemctl=systemd \
  mmdebstrap=mmdebstrap dpkg-source=dpkg-dev buildah=buildah readelf=binutils docker-registry=docker-registry
if have mmdebstrap && have dpkg-source; then "$root/scripts/image/base.sh" "$(dpkg --print-architecture)" >/dev/null; fi

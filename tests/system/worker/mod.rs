//! A real worker node: containerd and a kubelet.

//! What kubeadm leaves on a node that has joined, and the add-ons of an edge node.

use std::{fs, os::unix::fs::symlink};

use serde_json::json;
use support::{
    authority::{Authority, Credential},
    cluster::Cluster,
    programs, wait,
};

use super::{Image, Worker};

const CURRENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

pub fn has_new_certificate(worker: &Worker) -> bool {
    let target = fs::read_link(worker.path(CURRENT_CERTIFICATE)).unwrap_or_default();
    target.file_name().is_some_and(|name| name.to_string_lossy().starts_with("kubelet-client-2"))
}

/// Replaces the kubelet's certificate with one that has expired.
pub fn expire_certificate(cluster: &Cluster, worker: &Worker) {
    let current = worker.path(CURRENT_CERTIFICATE);
    fs::write(current.with_file_name("expired.pem"), certificate_and_key(cluster, &worker.name, -1)).unwrap();
    fs::remove_file(&current).unwrap();
    symlink("expired.pem", current).unwrap();
}

/// Starts the kubelet of a worker with systemd from units like kubeadm's, and waits until its Node is there.
pub fn join(cluster: &Cluster, worker: &Worker) {
    write_files(cluster, worker);
    let (name, kubelet) = (&worker.name, programs::find("kubelet").unwrap());
    worker.add_service("kubelet", &kubelet.to_string_lossy());
    let drop_in = format!(
        "[Service]\nEnvironment=\"KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
         --kubeconfig=/etc/kubernetes/kubelet.conf\"\nEnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\nExecStart=\n\
         ExecStart={} $KUBELET_KUBECONFIG_ARGS --config=/etc/kubelet.json $KUBELET_KUBEADM_ARGS\n",
        kubelet.display()
    );
    worker.write("/etc/systemd/system/kubelet.service.d/10-kubeadm.conf", &drop_in);
    let flags = format!("KUBELET_KUBEADM_ARGS=\"--hostname-override={name} --node-ip={}\"\n", worker.machine.ipv4);
    worker.write("/var/lib/kubelet/kubeadm-flags.env", &flags);
    worker.run("systemctl daemon-reload");
    worker.run("systemctl start kubelet");
    wait::until("the node to register", || !cluster.get(&format!("/api/v1/nodes/{name}")).is_null());
}

/// A kubelet renews its Lease before it registers. Until it has registered, it creates a deleted Node again.
pub fn wait_for_registration(worker: &Worker) {
    let process = worker.run("systemctl show --value --property=MainPID kubelet");
    let is_success = |line: &str| {
        line.split_whitespace().nth(2) == Some(process.trim()) && line.contains("Successfully registered node")
    };
    let log = || fs::read_to_string(worker.path("/var/log/kubelet.log")).unwrap();
    wait::until("the running kubelet to register", || log().lines().any(is_success));
}

fn certificate_and_key(cluster: &Cluster, node: &str, years_left: i32) -> String {
    let mut params = Authority::client_params(&format!("system:node:{node}"), "system:nodes");
    let year = k8s_openapi::jiff::Timestamp::now().to_zoned(k8s_openapi::jiff::tz::TimeZone::UTC).year();
    params.not_after = rcgen::date_time_ymd(i32::from(year) + years_left, 1, 1);
    let Credential { certificate, key } = cluster.plane.authority.issue(&params);
    certificate + &key
}

/// The certificate is due for rotation.
pub fn write_files(cluster: &Cluster, worker: &Worker) {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "default",
        "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
        "clusters": [{"name": "default", "cluster": {"server": cluster.plane.url(), "certificate-authority": "/etc/ca.crt"}}],
        "users": [{"name": "default", "user": {"client-certificate": CURRENT_CERTIFICATE, "client-key": CURRENT_CERTIFICATE}}],
    });
    for (path, content) in [
        ("/var/lib/kubelet/pki/first.pem", certificate_and_key(cluster, &worker.name, 2)),
        ("/etc/kubernetes/kubelet.conf", kubeconfig.to_string()),
    ] {
        worker.write(path, &content);
    }
    symlink("first.pem", worker.path(CURRENT_CERTIFICATE)).unwrap();
    let role = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
    cluster.kubectl(&format!(
        "create clusterrolebinding rotation-{0} --clusterrole={role} --user=system:node:{0}",
        worker.name
    ));
}

/// These keep kube-proxy from changing settings of the whole machine.
pub const HARMLESS_PROXY_FLAGS: &str = "--conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
                                        --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0";

/// Makes the images of kube-proxy and CoreDNS from this machine's programs.
pub fn import_add_ons(workers: &[&Worker], [kube_proxy, coredns]: [&str; 2]) {
    let [kube_proxy, coredns] = [kube_proxy, coredns].map(Image::new);
    kube_proxy.add(&programs::find("kube-proxy").unwrap(), "/kube-proxy").add_program("nft");
    kube_proxy.add_script("kube-proxy", &format!(r#"exec /kube-proxy "$@" {HARMLESS_PROXY_FLAGS}"#));
    coredns.add_program("coredns");
    for image in [kube_proxy.finish(&["kube-proxy"]), coredns.finish(&["coredns"])] {
        workers.iter().for_each(|worker| worker.import(&image));
    }
}

/// Applies config/edge, with images under the names that it gives.
pub fn install_add_ons(cluster: &Cluster, workers: &[&Worker]) {
    let manifests = cluster.kubectl("kustomize config/edge");
    let names = || manifests.lines().filter_map(|line| line.trim().strip_prefix("image: "));
    import_add_ons(
        workers,
        ["kube-proxy", "coredns"].map(|program| names().find(|name| name.contains(program)).unwrap()),
    );
    wait::until_ok("the add-ons", || cluster.try_apply(&manifests));
}

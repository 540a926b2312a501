//! A real node, set up as docs/guides/edge.md says.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use serde_json::json;
use support::{
    authority::{Authority, Credential},
    cluster::Cluster,
    process::Process,
    programs, project_path, wait,
};

use crate::{
    lab::Machine,
    worker::{Image, Worker},
};

pub const NAME: &str = "shop";
const CURRENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

pub struct Shop {
    services: Vec<Process>,
    pub worker: Worker,
    agent_kubeconfig: PathBuf,
    logs: PathBuf,
    pub rotates_certificates: bool,
}

/// The flags that a file in config/edge gives on the line that starts with `setting`.
fn shipped_flags(file: &str, setting: &str) -> Vec<String> {
    let unit = fs::read_to_string(project_path("config/edge").join(file)).unwrap();
    let line = unit.lines().find_map(|line| line.strip_prefix(setting)).unwrap();
    line.trim_end_matches('"').split(' ').filter(|word| word.starts_with("--")).map(String::from).collect()
}

impl Shop {
    /// Joins the cluster in the usual way, with a certificate that is due for rotation, and then switches the kubelet
    /// to the local API.
    pub fn join(cluster: &Cluster, machine: &Machine) -> Self {
        let mut worker = Worker::new(cluster, machine);
        worker.join(cluster, &[]);
        cluster.kubectl(&format!("label node {NAME} node-role.kubernetes.io/edge="));
        write_kubeadms_files(cluster, &worker);
        install_add_ons(cluster, &worker);
        let (agent_kubeconfig, logs) = (cluster.account_kubeconfig("moorline-agent"), cluster.plane.folder().into());
        let mut shop = Self { services: Vec::new(), worker, agent_kubeconfig, logs, rotates_certificates: true };
        shop.start_services();
        shop
    }

    fn start_services(&mut self) {
        let moorline = programs::moorline().get_program().to_string_lossy().into_owned();
        let mut edge = self.worker.command(&moorline);
        edge.arg("edge").args(shipped_flags("moorline-edge.service", "ExecStart="));
        let edge = Process::start("edge", &self.logs, &mut edge);
        edge.wait_for_log("serving the local API");

        let plugins = programs::cni_plugins();
        let mut agent = self.worker.command(&moorline);
        agent.args(["agent", "--node-name", NAME, "--kubeconfig"]).arg(&self.agent_kubeconfig);
        self.services = vec![edge, Process::start("agent", &self.logs, agent.arg("--cni-plugin-source").arg(plugins))];

        let flags = shipped_flags("20-moorline-edge.conf", "Environment=\"KUBELET_KUBECONFIG_ARGS=");
        let kubeconfig = flags[0].strip_prefix("--kubeconfig=").unwrap();
        let rotation = format!("--rotate-certificates={}", self.rotates_certificates);
        self.worker.start_kubelet(kubeconfig.as_ref(), &[&flags[1], &rotation]);
    }

    /// Kills everything, clears the kernel's network state, and starts again.
    pub fn reboot(&mut self) {
        self.worker.power_off();
        self.worker.power_on();
        self.start_services();
    }

    pub fn has_rotated_its_certificate(&self) -> bool {
        fs::read_link(self.worker.path(CURRENT_CERTIFICATE)).is_ok_and(|target| !target.ends_with("first.pem"))
    }

    /// Replaces the kubelet's certificate with one that has expired.
    pub fn expire_its_certificate(&self, cluster: &Cluster) {
        let current = self.worker.path(CURRENT_CERTIFICATE);
        fs::write(current.with_file_name("expired.pem"), certificate_and_key(cluster, -1)).unwrap();
        fs::remove_file(&current).unwrap();
        symlink("expired.pem", current).unwrap();
    }

    /// Runs kubectl on the node, against the local API.
    pub fn kubectl(&self, arguments: &str) -> Result<String, String> {
        let mut kubectl = self.worker.command("kubectl");
        kubectl.args(["--kubeconfig=/var/lib/moorline/edge/kubelet.kubeconfig", "--cache-dir=/run/kubectl"]);
        crate::lab::output_of(kubectl.args(arguments.split(' ')))
    }
}

fn certificate_and_key(cluster: &Cluster, years_left: i32) -> String {
    let mut params = Authority::client_params(&format!("system:node:{NAME}"), "system:nodes");
    let year = k8s_openapi::jiff::Timestamp::now().to_zoned(k8s_openapi::jiff::tz::TimeZone::UTC).year();
    params.not_after = rcgen::date_time_ymd(i32::from(year) + years_left, 1, 1);
    let Credential { certificate, key } = cluster.plane.authority.issue(&params);
    certificate + &key
}

fn write_kubeadms_files(cluster: &Cluster, worker: &Worker) {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "default",
        "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
        "clusters": [{"name": "default", "cluster": {"server": cluster.plane.url(), "certificate-authority": "/etc/ca.crt"}}],
        "users": [{"name": "default", "user": {"client-certificate": CURRENT_CERTIFICATE, "client-key": CURRENT_CERTIFICATE}}],
    });
    for (path, content) in [
        ("/var/lib/kubelet/pki/first.pem", certificate_and_key(cluster, 2)),
        ("/etc/kubernetes/kubelet.conf", kubeconfig.to_string()),
    ] {
        fs::create_dir_all(worker.path(path).parent().unwrap()).unwrap();
        fs::write(worker.path(path), content).unwrap();
    }
    symlink("first.pem", worker.path(CURRENT_CERTIFICATE)).unwrap();
    let role = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
    cluster.kubectl(&format!("create clusterrolebinding rotation --clusterrole={role} --group=system:nodes"));
}

/// Applies config/edge, with images made from this machine's programs under the names that it gives.
fn install_add_ons(cluster: &Cluster, worker: &Worker) {
    let manifests = cluster.kubectl("kustomize config/edge");
    for (program, helpers) in [("kube-proxy", &["nft"][..]), ("coredns", &[])] {
        let mut names = manifests.lines().filter_map(|line| line.trim().strip_prefix("image: "));
        let image = Image::new(names.find(|name| name.contains(program)).unwrap());
        helpers.iter().chain([&program]).for_each(|program| _ = image.add_program(program));
        worker.import(&image.finish(&[program]));
    }
    // These would change settings of the whole machine.
    let last = "- --proxy-mode=nftables\n";
    let harmless = [
        "conntrack-max-per-core",
        "conntrack-tcp-timeout-established",
        "conntrack-tcp-timeout-close-wait",
        "oom-score-adj",
    ];
    let flags = harmless.iter().fold(last.to_owned(), |flags, flag| format!("{flags}        - --{flag}=0\n"));
    assert!(manifests.contains(last));
    wait::until_ok("the add-ons", || cluster.try_apply(&manifests.replace(last, &flags)));
}

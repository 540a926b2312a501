//! Starts etcd and kube-apiserver, and writes kubeconfigs for them.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use tempfile::TempDir;

use super::{
    authority::{Authority, Credential},
    ports,
    process::Process,
    programs,
};

pub const SERVICE_RANGES: &str = "10.96.0.0/16,fd00:96::/108";

const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    userGroups: ['system:serviceaccounts:moorline-system', 'system:nodes']
";

pub struct Options {
    /// Where the API server listens: loopback, or an address in a network namespace of the test's own.
    pub ip: IpAddr,
    pub api_server_flags: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self { ip: Ipv4Addr::LOCALHOST.into(), api_server_flags: Vec::new() }
    }
}

pub enum Login<'a> {
    Certificate(&'a Credential),
    Token(&'a str),
}

pub struct ControlPlane {
    api_server: Process,
    etcd: Process,
    api_server_command: Command,
    etcd_command: Command,
    pub address: SocketAddr,
    pub etcd_address: SocketAddr,
    pub authority: Authority,
    folder: TempDir,
}

impl ControlPlane {
    /// Returns before the API server is ready.
    pub fn start(options: &Options) -> Self {
        let folder = tempfile::Builder::new().prefix("moorline-").tempdir().unwrap();
        let authority = Authority::new("test cluster");
        let serving = authority.server(&["127.0.0.1", "localhost", "10.96.0.1", &options.ip.to_string()]);
        let kubelet_client = authority.client("kube-apiserver-kubelet-client", "none");
        let accounts = rcgen::KeyPair::generate().unwrap();
        for (name, content) in [
            ("ca.crt", authority.pem()),
            ("ca.key", authority.key_pem()),
            ("server.crt", serving.certificate),
            ("server.key", serving.key),
            ("kubelet-client.crt", kubelet_client.certificate),
            ("kubelet-client.key", kubelet_client.key),
            ("accounts.key", accounts.serialize_pem()),
            ("accounts.pub", accounts.public_key_pem()),
            ("audit.yaml", AUDIT_POLICY.into()),
        ] {
            fs::write(folder.path().join(name), content).unwrap();
        }

        let (etcd_address, peer) = (ports::reserve(), ports::reserve());
        let mut etcd_command = programs::command("etcd");
        etcd_command.current_dir(&folder).env("ETCD_UNSUPPORTED_ARCH", "arm64").args([
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            &format!("--listen-client-urls=http://{etcd_address}"),
            &format!("--advertise-client-urls=http://{etcd_address}"),
            &format!("--listen-peer-urls=http://{peer}"),
        ]);
        let etcd = Self::launch_etcd(folder.path(), &mut etcd_command);

        let address = SocketAddr::new(options.ip, ports::reserve().port());
        let mut api_server_command = programs::command("kube-apiserver");
        api_server_command.current_dir(&folder).args([
            "--cert-dir=.",
            &format!("--etcd-servers=http://{etcd_address}"),
            &format!("--bind-address={}", options.ip),
            &format!("--advertise-address={}", options.ip),
            &format!("--secure-port={}", address.port()),
            &format!("--service-cluster-ip-range={SERVICE_RANGES}"),
            // Endpoints may not hold a loopback address.
            if options.ip.is_loopback() {
                "--endpoint-reconciler-type=none"
            } else {
                "--endpoint-reconciler-type=lease"
            },
            "--client-ca-file=ca.crt",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            "--audit-policy-file=audit.yaml",
            "--audit-log-path=audit.log",
        ]);
        // Less garbage collection makes the API server start faster.
        api_server_command.env("GOGC", "300").args(&options.api_server_flags);
        let api_server = Self::launch(folder.path(), &mut api_server_command);
        Self { api_server, etcd, api_server_command, etcd_command, address, etcd_address, authority, folder }
    }

    fn launch_etcd(folder: &Path, command: &mut Command) -> Process {
        let mut process = Process::start("etcd", folder, command);
        process.lines_on_failure = 0;
        process
    }

    /// Stops both servers, replaces the folder `to` with a copy of `from`, and starts them again.
    pub(super) fn copy_etcd_data(&mut self, from: &Path, to: &Path) {
        self.api_server.kill();
        self.etcd.stop();
        let _ = fs::remove_dir_all(to);
        assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
        self.etcd = Self::launch_etcd(self.folder.path(), &mut self.etcd_command);
        self.relaunch_api_server();
    }

    fn launch(folder: &Path, command: &mut Command) -> Process {
        let mut process = Process::start("kube-apiserver", folder, command);
        process.lines_on_failure = 3;
        process
    }

    /// A temporary directory that is removed with the cluster.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn kill_api_server(&mut self) {
        self.api_server.kill();
    }

    pub fn relaunch_api_server(&mut self) {
        self.api_server.kill();
        self.api_server = Self::launch(self.folder.path(), &mut self.api_server_command);
    }

    /// Panics with the logs if either server has ended.
    pub fn assert_running(&mut self) {
        for process in [&mut self.etcd, &mut self.api_server] {
            assert!(process.is_running(), "the control plane has ended:\n{}", process.log());
        }
    }

    /// Writes a new kubeconfig. `server` may be a proxy in front of the API server.
    pub fn kubeconfig(&self, server: &str, login: Login) -> PathBuf {
        static WRITTEN: AtomicU32 = AtomicU32::new(0);
        let user = match login {
            Login::Certificate(Credential { certificate, key }) => format!(
                "client-certificate-data: {}\n      client-key-data: {}",
                BASE64_STANDARD.encode(certificate),
                BASE64_STANDARD.encode(key)
            ),
            Login::Token(token) => format!("token: {token}"),
        };
        let authority = BASE64_STANDARD.encode(self.authority.pem());
        let kubeconfig = format!(
            "apiVersion: v1
kind: Config
current-context: test
contexts:
  - name: test
    context: {{cluster: test, user: test}}
clusters:
  - name: test
    cluster:
      server: {server}
      certificate-authority-data: {authority}
users:
  - name: test
    user:
      {user}
"
        );
        let path = self.folder().join(format!("kubeconfig-{}", WRITTEN.fetch_add(1, Ordering::Relaxed)));
        fs::write(&path, kubeconfig).unwrap();
        path
    }
}

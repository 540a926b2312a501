//! A real worker node: containerd and a stock kubelet on a lab machine.
//!
//! Each worker has its own mount and PID namespaces, so the usual paths and `hostPath` volumes work, and
//! switching it off ends its pods too. Its disk survives that.

mod image;
pub mod kubeadm;
mod systemd;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

pub use image::{BUSYBOX, Image};
use serde_json::{Value, json};
use support::{
    cluster::{Cluster, condition},
    process::Process,
    programs, wait,
};

use crate::lab::{self, Machine, output_of};

/// The address that kubelets give pods as their name server.
pub const CLUSTER_DNS: &str = "10.96.0.10";

/// Where a test may run a registry, without TLS, for the workers to pull from.
pub const REGISTRY: &str = "192.0.2.1:5000";

/// Runs as the node's first process, in its disk's folder. The kubelet and systemd get stand-ins for the
/// kernel settings that they would change for the whole machine.
const BOOT: &str = r#"set -e
for kept in alternatives ld.so.cache os-release passwd group protocols services nsswitch.conf hosts; do
  [ -e "etc/$kept" ] || [ ! -e "/etc/$kept" ] || cp -RP "/etc/$kept" etc/
done
for folder in etc opt var/lib var/log; do mount --bind "$folder" "/$folder"; done
mount -t tmpfs tmpfs /run
mount --bind /proc/sys/fs /proc/sys/fs -o ro
cat /proc/sys/kernel/random/uuid | tee boot_id >/run/boot_id
mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/core_pattern \
  kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  [ -e "/proc/sys/$setting" ] || continue
  cat "/proc/sys/$setting" >"/run/${setting##*/}"
  mount --bind "/run/${setting##*/}" "/proc/sys/$setting"
done
mount --make-rshared /
"#;
const WITHOUT_SYSTEMD: &str = "containerd --config /etc/containerd.toml & wait";

/// Whether this machine can run workers. If not, the test is skipped loudly.
#[track_caller]
pub fn can_run() -> bool {
    programs::needs(&["containerd", "ctr", "runc", "busybox", "kubelet", "kube-controller-manager", "kube-scheduler"])
}

/// Starts the controller manager, with `flags` and its own allocator off, and the scheduler.
pub fn start_controllers(cluster: &Cluster, flags: &[&str]) -> [Process; 2] {
    let start = |program, flags: &[&str]| {
        let mut command = programs::command(program);
        command.current_dir(cluster.plane.folder()).arg("--kubeconfig").arg(&cluster.admin_kubeconfig);
        command.args(["--leader-elect=false", "--secure-port=0"]).args(flags);
        let mut process = Process::start(program, cluster.plane.folder(), &mut command);
        process.lines_on_failure = 5;
        process
    };
    let signing = ["--root-ca-file=ca.crt", "--cluster-signing-cert-file=ca.crt", "--cluster-signing-key-file=ca.key"];
    [start("kube-controller-manager", &[&signing, flags].concat()), start("kube-scheduler", &[])]
}

pub struct Worker {
    pub name: String,
    pub machine: Machine,
    pub kubelet: Option<Process>,
    system: Option<Process>,
    disk: PathBuf,
    /// The control group of a node whose first process is systemd.
    control_group: Option<systemd::ControlGroup>,
}

impl Worker {
    /// Boots a node with containerd, the busybox image, and neither a kubelet nor a CNI plugin.
    pub fn new(cluster: &Cluster, machine: &Machine) -> Self {
        Self::boot(cluster, machine, None)
    }

    /// Like [`Self::new`], with a real systemd that knows only the units in the node's own `/etc/systemd/system`.
    pub fn with_systemd(cluster: &Cluster, machine: &Machine) -> Self {
        Self::boot(cluster, machine, Some(systemd::ControlGroup::new()))
    }

    fn boot(cluster: &Cluster, machine: &Machine, control_group: Option<systemd::ControlGroup>) -> Self {
        let (name, disk) = (machine.name.clone(), cluster.plane.folder().join(format!("disk-{}", machine.name)));
        for folder in ["etc/cni/net.d", "opt/cni/bin", "var/lib", "var/log"] {
            fs::create_dir_all(disk.join(folder)).unwrap();
        }
        let containerd = format!(
            "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\n\
             sandbox_image = \"{BUSYBOX}\"\nrestrict_oom_score_adj = true\ndisable_apparmor = true\n\
             registry.mirrors.\"{REGISTRY}\".endpoint = [\"http://{REGISTRY}\"]\n"
        );
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": "/etc/ca.crt"}},
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            "failSwapOn": false,
            "resolvConf": "",
            "clusterDNS": [CLUSTER_DNS],
            "clusterDomain": "cluster.local",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"},
            "nodeStatusUpdateFrequency": "2s",
        });
        for (file, content) in [
            ("containerd.toml", containerd),
            ("kubelet.json", kubelet.to_string()),
            ("ca.crt", cluster.plane.authority.pem()),
            ("machine-id", format!("{:032x}\n", fastrand::u128(..))),
            ("resolv.conf", String::new()),
        ] {
            fs::write(disk.join("etc").join(file), content).unwrap();
        }
        let mut worker = Self { name, machine: machine.clone(), kubelet: None, system: None, disk, control_group };
        if worker.control_group.is_some() {
            systemd::write_base_units(&worker);
        }
        worker.power_on();
        worker.import(&Image::new(BUSYBOX).finish(&["sleep", "1000000"]));
        worker
    }

    /// Where a path of the node's below `/etc`, `/opt`, `/var/lib` or `/var/log` is found from outside.
    pub fn path(&self, on_node: &str) -> PathBuf {
        self.disk.join(on_node.trim_start_matches('/'))
    }

    pub fn power_on(&mut self) {
        let init = self.control_group.as_ref().map_or(WITHOUT_SYSTEMD.into(), systemd::ControlGroup::start_systemd);
        let mut boot = self.machine.command("unshare");
        boot.current_dir(&self.disk).args([
            "--mount-proc",
            "--pid",
            "--uts",
            "--fork",
            "--kill-child",
            "sh",
            "-c",
            &format!("{BOOT}{init}"),
        ]);
        let mut system = Process::start("containerd", &self.disk, &mut boot);
        system.lines_on_failure = 10;
        self.system = Some(system);
        // Until the node has its own /run, the command would find the lab's, which has no containerd either.
        wait::until("the node to boot", || self.first_process().is_some());
        wait::until_ok("containerd", || output_of(self.command("ctr").args(["--connect-timeout=1s", "version"])));
    }

    /// Kills everything on the node at once, and clears its `/run` and its kernel's network state.
    pub fn power_off(&mut self) {
        self.kill_all();
        self.machine.reboot();
    }

    fn first_process(&self) -> Option<String> {
        let id = self.system.as_ref()?.id();
        Some(fs::read_to_string(format!("/proc/{id}/task/{id}/children")).ok()?.split_whitespace().next()?.into())
    }

    fn kill_all(&mut self) {
        let Some(first) = self.first_process() else { return };
        let tasks = fs::read_dir(format!("/proc/{first}/root/run/containerd/io.containerd.runtime.v2.task/k8s.io"));
        let containers: Vec<_> = tasks.into_iter().flatten().flatten().map(|task| task.file_name()).collect();
        (self.system, self.kubelet) = (None, None);
        wait::until("the node's processes to end", || fs::read_link(format!("/proc/{first}/root")).is_err());
        if let Some(group) = &self.control_group {
            group.clean_up(&fs::read_to_string(self.disk.join("boot_id")).unwrap());
        }
        // Control groups belong to the real machine, and no one else would remove them.
        let controllers = fs::read_dir("/sys/fs/cgroup").into_iter().flatten().flatten().map(|entry| entry.path());
        for hierarchy in controllers.chain(["/sys/fs/cgroup".into()]) {
            for group in containers.iter().map(|container| hierarchy.join("k8s.io").join(container)) {
                wait::until("a container to end", || fs::remove_dir(&group).is_ok() || !group.exists());
            }
        }
    }

    /// A program that will run on the node. Signals do not reach it: end it with [`Self::power_off`].
    pub fn command(&self, program: &str) -> Command {
        let mut command = programs::command("nsenter");
        command.args([
            "--net",
            "--mount",
            "--pid",
            "--uts",
            "--target",
            &self.first_process().expect("the node is off"),
        ]);
        command.arg(programs::find(program).unwrap_or_else(|| program.into()));
        command
    }

    /// Runs a command line on the node, split at spaces.
    pub fn try_run(&self, line: &str) -> Result<String, String> {
        let mut words = line.split(' ');
        output_of(self.command(words.next().unwrap()).args(words))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).unwrap_or_else(|error| panic!("{line} on {}: {error}", self.name))
    }

    /// Writes a file on the node, and its folders.
    pub fn write(&self, on_node: &str, content: &str) {
        fs::create_dir_all(self.path(on_node).parent().unwrap()).unwrap();
        fs::write(self.path(on_node), content).unwrap();
    }

    pub fn import(&self, image: &Image) {
        output_of(self.command("ctr").args(["--namespace=k8s.io", "images", "import"]).arg(image.archive())).unwrap();
    }

    /// Starts the kubelet, or restarts it if it is running. The pods keep running.
    pub fn start_kubelet(&mut self, kubeconfig: &Path, flags: &[&str]) {
        if let Some(mut old) = self.kubelet.take() {
            let _ = output_of(self.command("busybox").args(["sh", "-c", "kill -9 $(cat /run/kubelet.pid)"]));
            old.exit_status();
        }
        let mut command = self.command("sh");
        command
            .args(["-c", r#"echo $$ >/run/kubelet.pid; exec "$@""#, "kubelet"])
            .arg(programs::find("kubelet").unwrap());
        command.arg("--kubeconfig").arg(kubeconfig).arg("--config=/etc/kubelet.json").args(flags);
        command.args([format!("--hostname-override={}", self.name), format!("--node-ip={}", self.machine.ipv4)]);
        let mut kubelet = Process::start("kubelet", &self.disk, &mut command);
        kubelet.lines_on_failure = 25;
        self.kubelet = Some(kubelet);
    }

    /// Starts the kubelet straight against the API server, and waits until its Node is there.
    pub fn join(&mut self, cluster: &Cluster, flags: &[&str]) {
        self.start_kubelet(&cluster.node_kubeconfig(&self.name, &cluster.plane.url()), flags);
        wait::until("the node to register", || !cluster.get(&format!("/api/v1/nodes/{}", self.name)).is_null());
    }

    /// Asks containerd for the IDs of a pod's running containers, or of all pods' if `pod` is empty.
    pub fn containers(&self, pod: &str) -> Vec<String> {
        let ctr =
            |arguments: &[&str]| output_of(self.command("ctr").arg("--namespace=k8s.io").args(arguments)).unwrap();
        let tasks = ctr(&["tasks", "list"]);
        let of_pod =
            if pod.is_empty() { String::new() } else { format!(r#",labels."io.kubernetes.pod.name"=="{pod}""#) };
        let ids =
            ctr(&["containers", "list", "--quiet", &format!(r#"labels."io.cri-containerd.kind"==container{of_pod}"#)]);
        let is_running = |id: &&str| tasks.lines().any(|task| task.starts_with(*id) && task.contains("RUNNING"));
        ids.lines().filter(is_running).map(String::from).collect()
    }

    /// Runs a shell line in a pod's first running container, with no help from the API server. It may be repeated.
    pub fn exec(&self, pod: &str, line: &str) -> Result<String, String> {
        let container = self.containers(pod).into_iter().next().ok_or(format!("{pod} is not running"))?;
        // On a busy machine ctr can lose the output of a short command. The final dot shows that it has not.
        let line = format!("({line}) && printf .");
        wait::until_ok("ctr to pass on the output", || {
            let mut ctr = self.command("ctr");
            ctr.args(["--namespace=k8s.io", "tasks", "exec", &format!("--exec-id={}", fastrand::u64(..))]);
            match output_of(ctr.args([&container, "sh", "-c", &line])) {
                Ok(mut output) => (output.pop() == Some('.')).then_some(Ok(output)).ok_or("it was cut short"),
                failed => Ok(failed),
            }
        })
    }

    /// All that the containers of the pods whose names start with `pod` have logged.
    pub fn logs(&self, pod: &str) -> String {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let pods =
            entries(self.path("/var/log/pods")).filter(|path| path.to_string_lossy().contains(&format!("_{pod}")));
        pods.flat_map(entries).flat_map(entries).filter_map(|log| fs::read_to_string(log).ok()).collect()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self.logs("");
            let lines: Vec<_> = logs.lines().collect();
            eprintln!(
                "--- the end of the pods' logs on {}\n{}",
                self.name,
                lines[lines.len().saturating_sub(40)..].join("\n")
            );
        }
        for unit in ["kubelet", "moorline-edge", "moorline-agent"].iter().filter(|_| std::thread::panicking()) {
            let Ok(log) = fs::read_to_string(self.path(&format!("/var/log/{unit}.log"))) else { continue };
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- the end of {unit} on {}\n{}", self.name, lines[lines.len().saturating_sub(20)..].join("\n"));
        }
        self.kill_all();
    }
}

/// Waits until a pod is Ready, and returns it.
#[track_caller]
pub fn wait_for_pod(cluster: &Cluster, namespace: &str, name: &str) -> Value {
    wait::until_ok(&format!("the pod {name} to be ready"), || {
        let pod = cluster.get(&format!("/api/v1/namespaces/{namespace}/pods/{name}"));
        if condition(&pod, "Ready")["status"] == "True" { Ok(pod) } else { Err(pod["status"].to_string()) }
    })
}

#[test]
fn without_moorline_an_offline_reboot_starts_no_pod() {
    lab::run(|lab| {
        if !can_run() {
            return;
        }
        let cluster = Cluster::bare(&lab.options());
        let _controllers = start_controllers(&cluster, &[]);
        let mut worker = Worker::new(&cluster, &lab.machine("shop"));
        worker.join(&cluster, &[]);
        let spec = json!({"nodeName": "shop", "hostNetwork": true, "containers": [{"name": "main", "image": BUSYBOX}]});
        let pod = json!({"metadata": {"name": "till"}, "spec": spec});
        wait::until_ok("the default account", || cluster.request("POST", "/api/v1/namespaces/default/pods", &pod));
        wait_for_pod(&cluster, "default", "till");
        assert_eq!(
            worker.exec("till", "cat /var/run/secrets/kubernetes.io/serviceaccount/namespace").unwrap(),
            "default"
        );

        worker.machine.drop_uplink();
        worker.power_off();
        worker.power_on();
        worker.start_kubelet(&cluster.node_kubeconfig("shop", &cluster.plane.url()), &[]);
        worker.kubelet.as_ref().unwrap().wait_for_log("Unable to register node with API server");
        assert_eq!(worker.containers(""), Vec::<String>::new());

        worker.machine.restore_uplink();
        wait::until_eq("the running containers", || worker.containers("till").len(), 1);
    });
}

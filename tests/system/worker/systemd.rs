//! A real systemd as a worker's first process. It sees none of the real machine's units, and stays in a control group
//! of its own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use support::{programs, wait};

use super::Worker;

const CGROUPS: &str = "/sys/fs/cgroup";

pub struct ControlGroup(String);

fn hierarchies() -> Vec<PathBuf> {
    let mounted = fs::read_dir(CGROUPS).unwrap().flatten().map(|entry| entry.path());
    if Path::new(CGROUPS).join("cgroup.procs").exists() { vec![CGROUPS.into()] } else { mounted.collect() }
}

impl ControlGroup {
    pub fn new() -> Self {
        Self(format!("moorline-test-{}", fastrand::u64(..)))
    }

    /// The end of a boot script. The node gets its own /usr/local/bin, with links to the real machine's programs.
    pub fn start_systemd(&self) -> String {
        let is_systemds = |path: &PathBuf| [CGROUPS, "systemd", "unified"].iter().any(|name| path.ends_with(name));
        let groups = hierarchies().into_iter().filter(is_systemds).map(|path| path.join(&self.0).display().to_string());
        let join: String = groups.map(|group| format!("mkdir {group}; echo 0 >{group}/cgroup.procs\n")).collect();
        format!(
            "{join}mkdir -p bin /run/local-bin; mount --bind /usr/local/bin /run/local-bin
            for program in /run/local-bin/*; do [ ${{program##*/}} = moorline ] || ln -sfn $program bin/; done
            mount --bind bin /usr/local/bin
            [ ! -e /dev/console ] || mount --bind /dev/null /dev/console
            exec env -i container=moorline-test SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/systemd/system \\
              SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \\
              /lib/systemd/systemd --unit=multi-user.target --log-target=null --show-status=no"
        )
    }

    /// Removes what systemd has left on the real machine: its control groups, and the services' private /tmp.
    pub fn clean_up(&self, boot_id: &str) {
        fn remove(group: &Path) -> bool {
            let children = fs::read_dir(group).into_iter().flatten().flatten().map(|entry| entry.path());
            children.filter(|child| child.is_dir()).for_each(|child| _ = remove(&child));
            fs::remove_dir(group).is_ok() || !group.exists()
        }
        for hierarchy in hierarchies() {
            wait::until("the node's services to end", || remove(&hierarchy.join(&self.0)));
        }
        let prefix = format!("systemd-private-{}", boot_id.trim().replace('-', ""));
        for entry in ["/tmp", "/var/tmp"].into_iter().flat_map(fs::read_dir).flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                fs::remove_dir_all(entry.path()).unwrap();
            }
        }
    }
}

pub fn write_base_units(worker: &Worker) {
    for target in ["sysinit", "basic", "local-fs", "shutdown", "multi-user"] {
        worker.write(&format!("/etc/systemd/system/{target}.target"), "[Unit]\nDefaultDependencies=no\n");
    }
    // There is no journal.
    worker.write("/etc/systemd/system/service.d/log.conf", "[Service]\nStandardOutput=append:/var/log/%N.log\n");
    let containerd = programs::find("containerd").unwrap();
    worker.add_service("containerd", &format!("{} --config /etc/containerd.toml", containerd.display()));
}

impl Worker {
    /// Writes and enables a unit, but does not start it.
    pub fn add_service(&self, name: &str, command: &str) {
        let path = format!("/etc/systemd/system/{name}.service");
        let service = format!("ExecStart={command}\nRestart=always\nRestartSec=1\nKillMode=process\nDelegate=yes");
        self.write(
            &path,
            &format!("[Unit]\nStartLimitIntervalSec=0\n[Service]\n{service}\n[Install]\nWantedBy=multi-user.target\n"),
        );
        let wants = self.path("/etc/systemd/system/multi-user.target.wants");
        fs::create_dir_all(&wants).unwrap();
        std::os::unix::fs::symlink(&path, wants.join(format!("{name}.service"))).unwrap();
    }
}

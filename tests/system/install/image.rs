//! The image that `make image` builds, in a registry from which the workers pull it.

use std::{fs, net::TcpStream, path::Path, process::Command};

use support::{process::Process, programs, project_path, wait};

use crate::{lab::output_of, worker::REGISTRY};

pub fn name() -> String {
    format!("{REGISTRY}/moorline:test")
}

#[track_caller]
pub fn can_build() -> bool {
    programs::needs(&["make", "mmdebstrap", "dpkg-source", "buildah", "readelf", "docker-registry"])
}

/// The image has the binary under test. Returns the registry.
pub fn build_and_push(folder: &Path) -> Process {
    let config = folder.join("registry.yaml");
    let storage = folder.join("registry").display().to_string();
    let settings =
        format!("version: 0.1\nhttp: {{addr: '{REGISTRY}'}}\nstorage: {{filesystem: {{rootdirectory: {storage}}}}}\n");
    fs::write(&config, settings).unwrap();
    let mut registry =
        Process::start("registry", folder, programs::command("docker-registry").arg("serve").arg(config));
    registry.lines_on_failure = 3;
    wait::until("the registry", || TcpStream::connect(REGISTRY).is_ok());

    let mut make = programs::command("make");
    make.current_dir(project_path("")).args(["image", &format!("IMAGE={}", name()), "PUSH_FLAGS=--tls-verify=false"]);
    make.env("MOORLINE_BINARY", programs::moorline().get_program()).env("OUTPUT", folder.join("image"));
    // The lab has no way out, so the files that `make test` has fetched must do.
    output_of(make.env("OFFLINE", "1").env("NO_PROXY", "*")).unwrap();
    let files = output_of(Command::new("tar").arg("-tf").arg(folder.join("image/moorline.tar"))).unwrap();
    assert!(files.lines().any(|file| file == "oci-layout"), "{files}");
    registry
}

#[test]
fn a_program_that_needs_a_recent_glibc_or_another_library_is_not_portable() {
    if !programs::needs(&["readelf", "busybox", "true", "nft"]) {
        return;
    }
    let check = |program| {
        output_of(Command::new(project_path("scripts/image/portable.sh")).arg(programs::find(program).unwrap()))
    };
    check("busybox").unwrap();
    assert!(check("nft").unwrap_err().contains("needs libnftables"));
    // Every program that is linked against glibc 2.34 or later needs that version to start.
    assert!(check("true").unwrap_err().contains("but must start on 2.28"));
}

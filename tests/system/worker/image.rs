//! Container images, assembled from this machine's programs since none can be assumed to be pullable.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::json;
use support::programs;
use tempfile::TempDir;

use crate::lab::output_of;

/// Holds busybox, and sleeps. Every worker has it, and uses it for the pods' sandboxes too.
pub const BUSYBOX: &str = "example.com/busybox:test";

/// An archive that containerd can import.
pub struct Image {
    name: String,
    folder: TempDir,
}

impl Image {
    /// Starts from busybox.
    pub fn new(name: &str) -> Self {
        let image = Self { name: name.into(), folder: tempfile::tempdir().unwrap() };
        let busybox = programs::find("busybox").unwrap();
        image.add(&busybox, "/bin/busybox");
        for applet in output_of(Command::new(busybox).arg("--list")).unwrap().lines().filter(|name| *name != "busybox")
        {
            symlink("busybox", image.place(&format!("/bin/{applet}"))).unwrap();
        }
        fs::create_dir(image.place("/tmp")).unwrap();
        image
    }

    fn place(&self, path: &str) -> PathBuf {
        let place = self.folder.path().join("root").join(path.trim_start_matches('/'));
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&place);
        place
    }

    /// Copies a file in, with the shared libraries that it needs.
    pub fn add(&self, source: &Path, path: &str) -> &Self {
        fs::copy(source, self.place(path)).unwrap_or_else(|error| panic!("{}: {error}", source.display()));
        let libraries = output_of(Command::new("ldd").arg(source)).unwrap_or_default();
        for line in libraries.lines() {
            if let Some(library) = line.split_whitespace().find(|word| word.starts_with('/')) {
                // A library from the program's own search path goes into /lib, where the loader always looks.
                let is_standard = library.starts_with("/lib") || library.starts_with("/usr/lib");
                let name = Path::new(library).file_name().unwrap().to_string_lossy();
                fs::copy(library, self.place(&if is_standard { library.into() } else { format!("/lib/{name}") }))
                    .unwrap();
            }
        }
        self
    }

    /// Copies a program of this machine's to `/usr/local/bin`.
    pub fn add_program(&self, program: &str) -> &Self {
        self.add(&programs::find(program).unwrap(), &format!("/usr/local/bin/{program}"))
    }

    /// Writes a shell script to `/usr/local/bin`.
    pub fn add_script(&self, name: &str, script: &str) -> &Self {
        let path = self.place(&format!("/usr/local/bin/{name}"));
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        self
    }

    /// Builds the archive. The image's containers run as root.
    pub fn finish(self, entrypoint: &[&str]) -> Self {
        let folder = self.folder.path();
        let run = |program, arguments: &str| {
            output_of(Command::new(program).current_dir(folder).args(arguments.split(' '))).unwrap()
        };
        run("tar", "-cf layer.tar -C root .");
        let digest = format!("sha256:{}", &run("sha256sum", "layer.tar")[..64]);
        let config = json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "config": {"User": "0", "Entrypoint": entrypoint, "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [digest]},
        });
        let manifest = json!([{"Config": "config.json", "RepoTags": [self.name], "Layers": ["layer.tar"]}]);
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
        fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
        run("tar", "-cf image.tar manifest.json config.json layer.tar");
        self
    }

    pub(super) fn archive(&self) -> PathBuf {
        self.folder.path().join("image.tar")
    }
}

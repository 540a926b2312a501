//! Lists and pins images through `ctr`, which comes with containerd. The CRI can do the first but not the second.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
};

use crate::util::{error::Error, process::output_of};

pub const DEFAULT_SOCKET: &str = "/run/containerd/containerd.sock";
/// The kubelet's garbage collector skips an image with this label.
const PIN: &str = "io.cri-containerd.pinned";
/// Marks a pin as Moorline's, so that nobody else's is removed.
const OWN_PIN: &str = "moorline.dev/pinned";

#[derive(Clone)]
pub struct Containerd(PathBuf);

impl Containerd {
    pub fn at(socket: &Path) -> Self {
        Self(socket.into())
    }

    fn images(&self, arguments: &[&str]) -> Result<String, Error> {
        let mut ctr = Command::new("ctr");
        ctr.arg("--address").arg(&self.0).args(["--namespace=k8s.io", "--timeout=20s", "images"]).args(arguments);
        output_of(&mut ctr)
    }

    fn list(&self, filter: &[&str]) -> Result<BTreeSet<String>, Error> {
        Ok(self.images(&[&["list", "--quiet"], filter].concat())?.lines().map(String::from).collect())
    }

    pub fn present(&self) -> Result<BTreeSet<String>, Error> {
        self.list(&[])
    }

    /// Pins those of `wanted` that are present, and removes Moorline's other pins.
    pub fn pin_only(&self, wanted: &BTreeSet<String>) -> Result<(), Error> {
        let (present, pinned) = (self.present()?, self.list(&[&format!(r#"labels."{PIN}""#)])?);
        for image in wanted.intersection(&present).filter(|image| !pinned.contains(*image)) {
            self.images(&["label", "--", image, &format!("{PIN}=pinned"), &format!("{OWN_PIN}=true")])?;
        }
        for image in self.list(&[&format!(r#"labels."{OWN_PIN}""#)])?.difference(wanted) {
            self.images(&["label", "--", image, &format!("{PIN}="), &format!("{OWN_PIN}=")])?;
        }
        Ok(())
    }
}

/// The name under which containerd keeps an image that a pod names.
pub fn full_name(image: &str) -> String {
    let (tagged, digest) =
        image.trim().split_once('@').map_or((image.trim(), None), |(name, digest)| (name, Some(digest)));
    let (name, tag) = tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((tagged, "latest"));
    let (registry, path) = match name.split_once('/') {
        Some(("index.docker.io", path)) => ("docker.io", path),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => ("docker.io", name),
    };
    let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
    match digest {
        Some(digest) => format!("{registry}/{library}{path}@{digest}"),
        None => format!("{registry}/{library}{path}:{tag}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn image_names_are_completed_as_the_runtime_does() {
        for (written, kept) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("team/app:1", "docker.io/team/app:1"),
            ("index.docker.io/nginx:1", "docker.io/library/nginx:1"),
            ("localhost/app", "localhost/app:latest"),
            ("registry:5000/app", "registry:5000/app:latest"),
            ("example.com/a/b:1@sha256:00", "example.com/a/b@sha256:00"),
        ] {
            assert_eq!(full_name(written), kept);
        }
    }
}

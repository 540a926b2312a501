//! `moorline manifests`.

use std::{fs, path::PathBuf, process::ExitCode};

use clap::Args;

use super::{ClusterArgs, Error};
use crate::install::{NAMESPACE, manifests};

#[derive(Args)]
pub struct ManifestsArgs {
    /// The directory that contains crds/, config/ and docs/
    #[arg(long, value_name = "DIR", default_value = ".")]
    dir: PathBuf,
    /// The container image to put in the manifests
    #[arg(long, default_value = manifests::LOCAL_IMAGE)]
    image: String,
    /// Write nothing, and fail if a file is out of date
    #[arg(long)]
    check: bool,
}

pub fn run(args: &ManifestsArgs, cluster: &ClusterArgs) -> Result<ExitCode, Error> {
    if cluster.namespace != NAMESPACE {
        return Err(format!("the manifests always use {NAMESPACE}; for another namespace, install with Helm").into());
    }
    let mut stale = Vec::new();
    for (name, content) in manifests::files(args.image.trim())? {
        let path = args.dir.join(&name);
        if fs::read_to_string(&path).is_ok_and(|existing| existing == content) {
            continue;
        }
        if args.check {
            stale.push(name);
            continue;
        }
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, content)).map_err(|cause| {
            format!("cannot write {} ({cause}); pass a writable directory as --dir", path.display())
        })?;
        eprintln!("wrote {}", path.display());
    }
    if !stale.is_empty() {
        return Err(format!("out of date: {}; run `moorline manifests`", stale.join(", ")).into());
    }
    Ok(ExitCode::SUCCESS)
}

//! Secrets and ConfigMaps, each in a file that is named for its hash.
//!
//! They are not in the database, because a database keeps deleted data in its free pages until it reuses them. A file
//! is written before the transaction that refers to it, and removed after the transaction that drops it.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use crate::{
    edge::{
        node::state_dir::{create_private_dir, open_private_file, replace_private_file},
        object::{Id, Object},
    },
    k8s::kind::{CONFIG_MAP, SECRET},
    util::files::sync_folder,
};

/// A write of more than this succeeds only if it leaves this much space free, so that small changes still fit.
const HEADROOM_BYTES: usize = 256 << 10;
const HEADROOM_FILE: &str = "headroom";

pub fn has_own_file(id: &Id) -> bool {
    id.is(&SECRET) || id.is(&CONFIG_MAP)
}

/// Also removes a directory, which a damaged file system may have left in a file's place.
pub fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

pub struct ObjectFiles {
    pub dir: PathBuf,
    /// The objects whose files cannot be read, with their hashes. They stay in the index until they are replaced.
    pub damaged: BTreeMap<Id, u64>,
}

impl ObjectFiles {
    fn path(&self, hash: u64) -> PathBuf {
        self.dir.join(format!("{hash:016x}.json"))
    }

    /// Records the object as damaged if its file cannot be read or has another hash.
    pub fn read(&mut self, id: &Id, hash: u64) -> Option<Object> {
        let path = self.path(hash);
        let cause = match fs::read(&path).map(Object::from_json) {
            Ok(Some(object)) if object.hash == hash => return Some(object),
            Ok(_) => "the content does not match its hash".into(),
            Err(error) => error.to_string(),
        };
        tracing::error!(
            file = %path.display(),
            cause,
            "the file of {id} is damaged; pods that need it cannot start until it has been fetched again, \
             but the rest of the copy is served"
        );
        self.damaged.insert(id.clone(), hash);
        None
    }

    /// Writes the files that do not exist yet. Each is added to `created`, so that the caller can undo a failed write.
    pub fn write(&self, objects: &[(&Id, &Object)], created: &mut Vec<PathBuf>) -> io::Result<()> {
        create_private_dir(&self.dir)?;
        let mut bytes = 0;
        for (id, object) in objects.iter().filter(|(id, _)| has_own_file(id)) {
            let path = self.path(object.hash);
            if self.damaged.contains_key(*id) {
                remove(&path);
            }
            if !path.exists() {
                replace_private_file(&path, object.json())?;
                bytes += object.json().len();
                created.push(path);
            }
        }
        if bytes > HEADROOM_BYTES {
            let probe = self.dir.join(HEADROOM_FILE);
            let has_room = open_private_file(&probe).and_then(|mut file| file.write_all(&vec![1; HEADROOM_BYTES]));
            remove(&probe);
            has_room?;
        }
        sync_folder(&self.dir)
    }

    /// Removes everything from the directory except `index` and the files of these objects.
    pub fn remove_unused<'a>(&self, index: &Path, objects: impl Iterator<Item = (&'a Id, &'a Object)>) {
        let hashes = objects.filter(|(id, _)| has_own_file(id)).map(|(_, object)| object.hash);
        // A damaged file stays, because it may be readable at the next start.
        let used: HashSet<_> = hashes.chain(self.damaged.values().copied()).map(|hash| self.path(hash)).collect();
        let Ok(entries) = fs::read_dir(&self.dir) else { return };
        for path in entries.flatten().map(|entry| entry.path()) {
            if path != index && !used.contains(&path) {
                remove(&path);
            }
        }
    }
}

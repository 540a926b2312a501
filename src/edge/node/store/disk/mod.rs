//! The store's files. docs/edge-formats.md describes them.
//!
//! A database reuses the pages of what it deletes only in time. So each Secret and ConfigMap is a file of
//! its own, written before the transaction that names it, and removed after the one that drops it.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, backends::InMemoryBackend};

use crate::{
    edge::{
        node::{state_dir as files, state_dir::StateFolder},
        object::{Id, Object},
    },
    k8s::kind::{CONFIG_MAP, SECRET},
    util::{error::Error, files::sync_folder},
};

const FORMAT: &str = "1";
/// The hash and the JSON, which is empty if it is in a file.
const OBJECTS: TableDefinition<&str, (u64, &[u8])> = TableDefinition::new("objects");
const NOTES: TableDefinition<&str, &str> = TableDefinition::new("notes");
const INDEX: &str = "index.redb";
const DAMAGED: &str = "damaged.redb";
const CACHE_BYTES: usize = 512 << 10;
/// Files of more than this are stored only if as much space is left after them, so that small changes still fit.
const HEADROOM_BYTES: usize = 256 << 10;
const HEADROOM: &str = "headroom";
const EIO: i32 = 5;

pub type Objects = BTreeMap<Id, Object>;
pub type Changes = BTreeMap<Id, Option<Object>>;
pub type Notes = BTreeMap<String, String>;

pub struct Disk {
    folder: PathBuf,
    node: String,
    /// `None` after a failed write, which may or may not have reached the disk.
    database: Option<Database>,
    /// The hashes of the objects whose files cannot be used. They stay in the index until they are replaced.
    damaged: BTreeMap<Id, u64>,
}

enum Fault {
    /// Nothing is wrong with the files.
    Unavailable(String),
    Damaged(String),
}

impl<E: Into<redb::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        use io::ErrorKind::{InvalidData, IsADirectory, NotFound, PermissionDenied, UnexpectedEof};
        let is_damage = |error: &io::Error| {
            matches!(error.kind(), InvalidData | IsADirectory | NotFound | PermissionDenied | UnexpectedEof)
                || error.raw_os_error() == Some(EIO)
        };
        match error.into() {
            redb::Error::DatabaseAlreadyOpen => Self::Unavailable("another `moorline edge` is using it".into()),
            redb::Error::Io(error) if !is_damage(&error) => Self::Unavailable(error.to_string()),
            error => Self::Damaged(error.to_string()),
        }
    }
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder
}

fn is_in_file(id: &Id) -> bool {
    id.is(&SECRET) || id.is(&CONFIG_MAP)
}

/// Damage may have left a folder in a file's place.
fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

impl Disk {
    pub fn open(state: &StateFolder, node: &str) -> Result<(Self, Objects, Notes), Error> {
        let mut disk =
            Self { folder: state.path("store"), node: node.into(), database: None, damaged: BTreeMap::new() };
        let loaded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| disk.load()));
        let (objects, notes) = match loaded.unwrap_or_else(|_| Err(Fault::Damaged("its index is unreadable".into()))) {
            Ok(contents) => contents,
            Err(Fault::Unavailable(why)) => {
                return Err(format!("cannot open the store in {} ({why}); mend that", disk.folder.display()).into());
            }
            Err(Fault::Damaged(why)) => {
                let aside = state.path(DAMAGED);
                tracing::error!(
                    "the store cannot be used ({why}); it is set aside as {}, and the hub will fill a new one",
                    aside.display()
                );
                (disk.database, disk.damaged) = Default::default();
                remove(&aside);
                fs::rename(disk.folder.join(INDEX), &aside)
                    .map_err(|error| format!("cannot make {} ({error}); check that disk", aside.display()))?;
                Default::default()
            }
        };
        disk.sweep(objects.iter());
        Ok((disk, objects, notes))
    }

    fn connect(&self) -> Result<Database, redb::Error> {
        files::make_folder(&self.folder)?;
        let path = self.folder.join(INDEX);
        // Made here, so that it is private from its first byte.
        files::private_file().open(&path)?;
        Ok(builder().create(path)?)
    }

    fn load(&mut self) -> Result<(Objects, Notes), Fault> {
        match self.connect() {
            Ok(database) => {
                let contents = self.read(&database)?;
                self.database = Some(database);
                Ok(contents)
            }
            // Opening writes, which a full disk must not make a reason to start no pod.
            Err(redb::Error::Io(error)) if error.kind() == io::ErrorKind::StorageFull => {
                let (bytes, memory) = (fs::read(self.folder.join(INDEX))?, InMemoryBackend::new());
                memory.set_len(bytes.len() as u64).and_then(|()| memory.write(0, &bytes)).map_err(|_| error)?;
                self.read(&builder().create_with_backend(memory)?)
            }
            Err(error) => Err(error.into()),
        }
    }

    fn read(&mut self, database: &Database) -> Result<(Objects, Notes), Fault> {
        let transaction = database.begin_read()?;
        let (mut objects, mut notes) = (Objects::new(), Notes::new());
        if transaction.list_tables()?.next().is_none() {
            return Ok((objects, notes));
        }
        for entry in transaction.open_table(NOTES)?.iter()? {
            let (name, note) = entry?;
            notes.insert(name.value().into(), note.value().into());
        }
        for (name, expected) in [("format", FORMAT), ("node", &self.node)] {
            let found = notes.remove(name).unwrap_or_default();
            if found != expected {
                return Err(Fault::Damaged(format!("its {name} is {found}, not {expected}")));
            }
        }
        for entry in transaction.open_table(OBJECTS)?.iter()? {
            let (id, value) = entry?;
            let (id, (hash, json)) = (Id::from(id.value()), value.value());
            if json.is_empty() {
                objects.extend(self.read_file(&id, hash).map(|object| (id, object)));
                continue;
            }
            let object = Object::from_json(json.into()).filter(|object| object.hash == hash);
            objects.insert(id.clone(), object.ok_or_else(|| Fault::Damaged(format!("{id} is not as it was written")))?);
        }
        Ok((objects, notes))
    }

    fn read_file(&mut self, id: &Id, hash: u64) -> Option<Object> {
        let file = self.file_of(hash);
        let cause = match fs::read(&file).map(Object::from_json) {
            Ok(Some(object)) if object.hash == hash => return Some(object),
            Ok(_) => "it is not as it was written".into(),
            Err(error) => error.to_string(),
        };
        tracing::error!(
            "the file {} of {id} is damaged ({cause}); pods that need it cannot start until the uplink brings it again, \
             and the rest of the copy is served",
            file.display()
        );
        self.damaged.insert(id.clone(), hash);
        None
    }

    pub fn damaged(&self) -> impl Iterator<Item = (&Id, u64)> {
        self.damaged.iter().map(|(id, hash)| (id, *hash))
    }

    fn file_of(&self, hash: u64) -> PathBuf {
        self.folder.join(format!("{hash:016x}.json"))
    }

    /// Removes every file that holds none of these objects.
    fn sweep<'a>(&self, objects: impl Iterator<Item = (&'a Id, &'a Object)>) {
        // A file that could not be read may be readable at the next start.
        let hashes = objects.filter(|(id, _)| is_in_file(id)).map(|(_, kept)| kept.hash);
        let kept: HashSet<_> = hashes.chain(self.damaged.values().copied()).map(|hash| self.file_of(hash)).collect();
        let is_stray = |path: &Path| !path.ends_with(INDEX) && !kept.contains(path);
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten().filter(|entry| is_stray(&entry.path()))
        {
            remove(&entry.path());
        }
    }

    /// Stores `changes` to `present`, and the notes that are named, all or nothing. A name with no note removes it.
    pub fn write(
        &mut self,
        present: &Objects,
        changes: &Changes,
        notes: &Notes,
        names: &[&str],
    ) -> Result<(), redb::Error> {
        // A store that was deleted under this process is written anew too.
        self.database.take_if(|_| !self.folder.join(INDEX).exists());
        let is_anew = self.database.is_none();
        let unchanged = || present.iter().filter(|(id, _)| !changes.contains_key(*id));
        let changed = || changes.iter().filter_map(|(id, object)| Some((id, object.as_ref()?)));
        let mut to_store: Vec<_> = changed().collect();
        if is_anew {
            to_store.extend(unchanged());
        }
        let has_files = is_anew || changes.keys().any(is_in_file);

        // Files come first, so that one which does not fit leaves the index open.
        let mut made = Vec::new();
        let written = if has_files { self.write_files(&to_store, &mut made) } else { Ok(()) };
        let failure = match written {
            Ok(()) => self.write_index(&to_store, changes, notes, names).err(),
            Err(error) => Some(error.into()),
        };
        if let Some(error) = failure {
            // After any other failure the index may name the files.
            if matches!(&error, redb::Error::Io(error) if error.kind() == io::ErrorKind::StorageFull)
                || self.database.is_some()
            {
                made.iter().for_each(|file| remove(file));
            }
            return Err(error);
        }
        self.damaged.retain(|id, _| !changes.contains_key(id));
        if has_files {
            self.sweep(unchanged().chain(changed()));
        }
        Ok(())
    }

    fn write_files(&self, objects: &[(&Id, &Object)], made: &mut Vec<PathBuf>) -> io::Result<()> {
        files::make_folder(&self.folder)?;
        let mut bytes = 0;
        for (id, object) in objects.iter().filter(|(id, _)| is_in_file(id)) {
            let file = self.file_of(object.hash);
            if self.damaged.contains_key(*id) {
                remove(&file);
            }
            if !file.exists() {
                files::replace(&file, object.json())?;
                bytes += object.json().len();
                made.push(file);
            }
        }
        if bytes > HEADROOM_BYTES {
            let probe = self.folder.join(HEADROOM);
            let has_room =
                files::private_file().open(&probe).and_then(|mut file| file.write_all(&vec![1; HEADROOM_BYTES]));
            remove(&probe);
            has_room?;
        }
        sync_folder(&self.folder)
    }

    fn write_index(
        &mut self,
        objects: &[(&Id, &Object)],
        changes: &Changes,
        notes: &Notes,
        names: &[&str],
    ) -> Result<(), redb::Error> {
        let is_anew = self.database.is_none();
        let database = self.database.take().map_or_else(|| self.connect(), Ok)?;
        let transaction = database.begin_write()?;
        {
            let (mut object_table, mut note_table) = (transaction.open_table(OBJECTS)?, transaction.open_table(NOTES)?);
            let mut names = names.to_vec();
            if is_anew {
                object_table.retain(|_, _| false)?;
                note_table.retain(|_, _| false)?;
                names.extend(notes.keys().map(String::as_str));
                for (id, hash) in &self.damaged {
                    object_table.insert(id.as_str(), (*hash, &[][..]))?;
                }
            }
            for (id, _) in changes.iter().filter(|(_, object)| object.is_none()) {
                object_table.remove(id.as_str())?;
            }
            for (id, object) in objects {
                object_table
                    .insert(id.as_str(), (object.hash, if is_in_file(id) { &[][..] } else { object.json() }))?;
            }
            for name in names {
                match notes.get(name) {
                    Some(note) => note_table.insert(name, note.as_str())?,
                    None => note_table.remove(name)?,
                };
            }
            note_table.insert("format", FORMAT)?;
            note_table.insert("node", self.node.as_str())?;
        }
        transaction.commit()?;
        self.database = Some(database);
        Ok(())
    }

    /// Removes the files themselves, so that no page of them stays.
    pub fn erase(&mut self) -> io::Result<()> {
        (self.database, self.damaged) = Default::default();
        let _ = fs::remove_file(self.folder.join(INDEX));
        fs::remove_dir_all(&self.folder)
    }

    /// It may hold tokens.
    pub fn erase_damaged(&self) {
        let _ = fs::remove_file(self.folder.with_file_name(DAMAGED));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        edge::node::{overrides::Overlay, store::Store, tokens::Purpose},
        k8s::kind::SERVICE,
    };

    const SERVICE_JSON: &[u8] = br#"{"metadata":{"name":"a"},"kind":"Service"}"#;
    const SECRET_JSON: &[u8] = br#"{"metadata":{"name":"a"},"kind":"Secret"}"#;
    const OVERLAY: &str = r#"{"pods":{"v1/pods/shop/a":{"uid":"u","addresses":["10.0.0.1"],"ready":true,"reported":true,"status":{}}},"nodeStatus":null}"#;
    const TOKENS: &str = r#"[[{"account":{"namespace":"shop","name":"default"},"pod":"a","podUid":"u","audiences":[],"seconds":3607},"t"]]"#;

    /// Lays a store out by hand, as version 1 did.
    fn sample(format: &str) -> (tempfile::TempDir, StateFolder) {
        let scratch = tempfile::tempdir().unwrap();
        let store = scratch.path().join("store");
        fs::create_dir(&store).unwrap();
        fs::write(store.join("6a3ab93ba31557ca.json"), SECRET_JSON).unwrap();
        let database = Database::create(store.join("index.redb")).unwrap();
        let transaction = database.begin_write().unwrap();
        let mut objects = transaction.open_table(TableDefinition::<&str, (u64, &[u8])>::new("objects")).unwrap();
        objects.insert("v1/services/shop/a", (0xb2b08ea151d113c3, SERVICE_JSON)).unwrap();
        objects.insert("v1/secrets/shop/a", (0x6a3ab93ba31557ca, &[][..])).unwrap();
        let mut notes = transaction.open_table(TableDefinition::<&str, &str>::new("notes")).unwrap();
        for (name, note) in [("format", format), ("node", "shop-1"), ("overlay", OVERLAY), ("tokens", TOKENS)] {
            notes.insert(name, note).unwrap();
        }
        drop((objects, notes));
        transaction.commit().unwrap();
        let folder = StateFolder::open(scratch.path()).unwrap();
        (scratch, folder)
    }

    #[test]
    fn a_store_of_version_1_is_read() {
        let (_scratch, folder) = sample("1");
        let (_, objects, notes) = Disk::open(&folder, "shop-1").unwrap();
        assert_eq!(
            [&SERVICE, &SECRET].map(|kind| objects[&Id::new(kind, "shop", "a")].json()),
            [SERVICE_JSON, SECRET_JSON]
        );
        let overlay: Overlay = serde_json::from_str(&notes["overlay"]).unwrap();
        assert_eq!(serde_json::to_string(&overlay).unwrap(), OVERLAY);
        let tokens: Vec<(Purpose, String)> = serde_json::from_str(&notes["tokens"]).unwrap();
        assert_eq!(serde_json::to_string(&tokens).unwrap(), TOKENS);
    }

    #[test]
    fn a_store_of_a_later_version_or_of_another_node_is_set_aside_until_the_copy_is_dropped() {
        for (format, node) in [("2", "shop-1"), ("1", "shop-2")] {
            let (_scratch, folder) = sample(format);
            let store = Store::open(&folder, node, &Default::default()).unwrap();
            assert!(store.with_objects(|objects| objects.is_empty()));
            assert!(folder.path("damaged.redb").exists());
            assert!(!folder.path("store/6a3ab93ba31557ca.json").exists());
            store.clear();
            assert!(!folder.path("damaged.redb").exists());
        }
    }
}

//! The store on disk: a redb database, called the index, and [`object_files`]. docs/reference/formats.md has the format.

mod object_files;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs, io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
};

use object_files::{ObjectFiles, has_own_file, remove};
use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, backends::InMemoryBackend};

use crate::{
    edge::{
        node::{
            objects::{Changes, Objects},
            state_dir::{StateDir, create_private_dir, open_private_file},
        },
        object::{Id, Object},
    },
    util::error::Error,
};

const FORMAT: &str = "1";
/// Maps an id to the object's hash and JSON. The JSON is empty if the object has its own file.
const OBJECTS: TableDefinition<&str, (u64, &[u8])> = TableDefinition::new("objects");
const NOTES: TableDefinition<&str, &str> = TableDefinition::new("notes");
const CACHE_BYTES: usize = 512 << 10;
const EIO: i32 = 5;

pub type Notes = BTreeMap<String, String>;

pub struct Disk {
    node: String,
    index_path: PathBuf,
    /// Where an index that cannot be used is moved to.
    set_aside_path: PathBuf,
    /// `None` if the index's content is not known, as after a failed write. The next write then rewrites all of it.
    database: Option<Database>,
    files: ObjectFiles,
}

enum LoadError {
    /// The files may be intact, so they are left alone and the daemon exits.
    Unavailable(String),
    /// The index is set aside, and the daemon starts without a copy.
    Damaged(String),
}

impl<E: Into<redb::Error>> From<E> for LoadError {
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

fn is_disk_full(error: &redb::Error) -> bool {
    matches!(error, redb::Error::Io(error) if error.kind() == io::ErrorKind::StorageFull)
}

fn builder() -> redb::Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder
}

impl Disk {
    pub fn open(state_dir: &StateDir, node: &str) -> Result<(Self, Objects, Notes), Error> {
        let dir = state_dir.path("store");
        let mut disk = Self {
            node: node.into(),
            index_path: dir.join("index.redb"),
            set_aside_path: state_dir.path("damaged.redb"),
            database: None,
            files: ObjectFiles { dir, damaged: BTreeMap::new() },
        };
        // redb can panic on a corrupt file.
        let loaded = catch_unwind(AssertUnwindSafe(|| disk.load()))
            .unwrap_or_else(|_| Err(LoadError::Damaged("its index is unreadable".into())));
        let (objects, notes) = match loaded {
            Ok(loaded) => loaded,
            Err(LoadError::Unavailable(cause)) => {
                let dir = disk.files.dir.display();
                return Err(format!("cannot open the store in {dir} ({cause}); fix that and start again").into());
            }
            Err(LoadError::Damaged(cause)) => {
                disk.set_index_aside(&cause)?;
                Default::default()
            }
        };
        disk.files.remove_unused(&disk.index_path, objects.iter());
        Ok((disk, objects, notes))
    }

    fn set_index_aside(&mut self, cause: &str) -> Result<(), Error> {
        let aside = self.set_aside_path.display();
        tracing::error!(cause, "the store cannot be used; it is set aside as {aside}, and the hub will fill a new one");
        (self.database, self.files.damaged) = Default::default();
        remove(&self.set_aside_path);
        let moved = fs::rename(&self.index_path, &self.set_aside_path);
        Ok(moved.map_err(|error| format!("cannot make {aside} ({error}); check that disk"))?)
    }

    fn open_database(&self) -> Result<Database, redb::Error> {
        create_private_dir(&self.files.dir)?;
        // redb would create the file with the default permissions.
        open_private_file(&self.index_path)?;
        Ok(builder().create(&self.index_path)?)
    }

    fn load(&mut self) -> Result<(Objects, Notes), LoadError> {
        match self.open_database() {
            Ok(database) => {
                let loaded = self.read(&database)?;
                self.database = Some(database);
                Ok(loaded)
            }
            // Opening a database writes to it. Pods must start on a full disk too, so a copy is opened in memory.
            Err(error) if is_disk_full(&error) => {
                let (bytes, memory) = (fs::read(&self.index_path)?, InMemoryBackend::new());
                memory.set_len(bytes.len() as u64).and_then(|()| memory.write(0, &bytes)).map_err(|_| error)?;
                self.read(&builder().create_with_backend(memory)?)
            }
            Err(error) => Err(error.into()),
        }
    }

    fn read(&mut self, database: &Database) -> Result<(Objects, Notes), LoadError> {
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
                return Err(LoadError::Damaged(format!("its {name} is {found}, not {expected}")));
            }
        }
        for entry in transaction.open_table(OBJECTS)?.iter()? {
            let (id, value) = entry?;
            let (id, (hash, json)) = (Id::from(id.value()), value.value());
            if json.is_empty() {
                objects.extend(self.files.read(&id, hash).map(|object| (id, object)));
                continue;
            }
            match Object::from_json(json.into()) {
                Some(object) if object.hash == hash => objects.insert(id, object),
                _ => return Err(LoadError::Damaged(format!("{id} does not match its hash"))),
            };
        }
        Ok((objects, notes))
    }

    pub fn damaged(&self) -> impl Iterator<Item = (&Id, u64)> {
        self.files.damaged.iter().map(|(id, hash)| (id, *hash))
    }

    /// Atomically applies `changes` to the `current` objects and saves `changed_notes`. A changed note that `notes`
    /// lacks is deleted.
    pub fn write(
        &mut self,
        current: &Objects,
        changes: &Changes,
        notes: &Notes,
        changed_notes: &[&str],
    ) -> Result<(), redb::Error> {
        // Someone may have deleted the store while this process was running.
        if !self.index_path.exists() {
            self.database = None;
        }
        let is_rewrite = self.database.is_none();
        let unchanged = || current.iter().filter(|(id, _)| !changes.contains_key(*id));
        let changed = || changes.iter().filter_map(|(id, object)| Some((id, object.as_ref()?)));
        let mut to_write: Vec<_> = changed().collect();
        if is_rewrite {
            to_write.extend(unchanged());
        }
        let affects_files = is_rewrite || changes.keys().any(has_own_file);

        // Files come first, so that a file which does not fit leaves the database open and untouched.
        let mut created = Vec::new();
        let result = if affects_files { self.files.write(&to_write, &mut created) } else { Ok(()) };
        let result =
            result.map_err(Into::into).and_then(|()| self.write_index(&to_write, changes, notes, changed_notes));
        if let Err(error) = result {
            // After any other failure the transaction may have reached the disk, and then it needs the new files.
            if is_disk_full(&error) || self.database.is_some() {
                created.iter().for_each(|path| remove(path));
            }
            return Err(error);
        }
        self.files.damaged.retain(|id, _| !changes.contains_key(id));
        if affects_files {
            self.files.remove_unused(&self.index_path, unchanged().chain(changed()));
        }
        Ok(())
    }

    /// Leaves `self.database` empty if it fails.
    fn write_index(
        &mut self,
        objects: &[(&Id, &Object)],
        changes: &Changes,
        notes: &Notes,
        changed_notes: &[&str],
    ) -> Result<(), redb::Error> {
        let (database, is_rewrite) = match self.database.take() {
            Some(database) => (database, false),
            None => (self.open_database()?, true),
        };
        let transaction = database.begin_write()?;
        {
            let (mut object_table, mut note_table) = (transaction.open_table(OBJECTS)?, transaction.open_table(NOTES)?);
            let mut changed_notes = changed_notes.to_vec();
            if is_rewrite {
                object_table.retain(|_, _| false)?;
                note_table.retain(|_, _| false)?;
                changed_notes.extend(notes.keys().map(String::as_str));
                for (id, hash) in &self.files.damaged {
                    object_table.insert(id.as_str(), (*hash, &[][..]))?;
                }
            }
            for (id, _) in changes.iter().filter(|(_, object)| object.is_none()) {
                object_table.remove(id.as_str())?;
            }
            for (id, object) in objects {
                let json = if has_own_file(id) { &[][..] } else { object.json() };
                object_table.insert(id.as_str(), (object.hash, json))?;
            }
            for name in changed_notes {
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

    /// Removes the database's file and not just its rows, so that no token stays behind in a free page.
    pub fn erase(&mut self) -> io::Result<()> {
        (self.database, self.files.damaged) = Default::default();
        let _ = fs::remove_file(&self.index_path);
        fs::remove_dir_all(&self.files.dir)
    }

    /// An index that was set aside may hold tokens too.
    pub fn erase_set_aside_index(&self) {
        let _ = fs::remove_file(&self.set_aside_path);
    }
}

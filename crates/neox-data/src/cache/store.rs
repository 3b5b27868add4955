//! The folder of the cache's entries: who uses which, and which go when it is full.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, io};

use bytesize::ByteSize;
use tempfile::TempDir;

use crate::files::{self, open_or_create};
use crate::{Error, Result};

const LIMIT_VARIABLE: &str = "NEOX8_CACHE_LIMIT";
/// About ten billion tokens. A larger corpus is better kept as a pair.
const DEFAULT_LIMIT: ByteSize = ByteSize::gib(20);
/// In each entry and draft: held by whoever uses it, and as old as its last use.
const LEASE: &str = "lease";

/// The entries, each a folder.
pub(crate) struct Store {
    folder: PathBuf,
    limit: u64,
}

/// Keeps an entry or a draft from being removed. A cache that cannot be written may give none.
#[derive(Debug)]
pub(crate) struct Lease {
    _held: Option<File>,
}

/// An entry in the making, which is removed if it is dropped.
pub(crate) struct Draft {
    // Closed first: NFS keeps an open file, and so its folder.
    lease: Lease,
    folder: TempDir,
}

impl Store {
    /// Opens the store under `root`, or under [`cache_folder`], and removes the drafts of
    /// processes that were stopped.
    pub(crate) fn open(root: Option<&Path>) -> Result<Self> {
        let root = root.map_or_else(cache_folder, |root| Ok(root.to_owned()))?;
        let store = Self { folder: root.join("tokenized"), limit: limit()? };
        files::create_folder(&store.folder)?;
        let _turn = store.take_turn();
        for draft in store.folders().filter(|folder| is_draft(folder)) {
            remove_if_unused(&draft);
        }
        Ok(store)
    }

    pub(crate) fn entry(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// `None` if there is no such entry.
    pub(crate) fn lease(&self, entry: &Path) -> Option<Lease> {
        let _turn = self.take_turn();
        entry.exists().then(|| Lease::take(entry))
    }

    /// Removes a damaged entry, which is of no use to anyone.
    pub(crate) fn remove(&self, entry: &Path) -> Result<()> {
        let _turn = self.take_turn();
        match fs::remove_dir_all(entry) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Error::changing("remove the damaged cache entry", entry)(error))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn draft(&self) -> Result<Draft> {
        let _turn = self.take_turn();
        let folder = tempfile::Builder::new().suffix(".partial").tempdir_in(&self.folder);
        let folder = folder.map_err(Error::writing(&self.folder))?;
        Ok(Draft { lease: Lease::take(folder.path()), folder })
    }

    /// Makes `draft` the `entry`, and then evicts. Nothing else does, so that data sets which are
    /// over the limit together do not evict each other at every start.
    pub(crate) fn publish(&self, draft: Draft, entry: &Path) -> Result<Lease> {
        let _turn = self.take_turn();
        drop(draft.lease);
        // Another process may have finished the same entry first, and its tokens are the same.
        if let Err(error) = fs::rename(draft.folder.path(), entry)
            && !entry.exists()
        {
            return Err(Error::writing(entry)(error));
        }
        let lease = Lease::take(entry);
        self.evict();
        Ok(lease)
    }

    /// Removes entries that are not in use, the longest unused first, until all fit the limit.
    fn evict(&self) {
        let entries = self.folders().filter(|folder| !is_draft(folder));
        let mut entries: Vec<_> = entries.map(|it| (last_use(&it), size(&it), it)).collect();
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, size, _)| size).sum();
        for (_, size, entry) in entries {
            if total > self.limit && remove_if_unused(&entry) {
                total -= size;
            }
        }
    }

    /// The folders that a store makes, and none that somebody else has put there.
    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        let is_key = |name: &str| name.len() == 64 && name.bytes().all(|it| it.is_ascii_hexdigit());
        let all = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        all.filter(move |it| is_draft(&it.path()) || is_key(&it.file_name().to_string_lossy()))
            .map(|entry| entry.path())
    }

    /// Waits until no other process is between finding a folder and leasing or removing it.
    fn take_turn(&self) -> Option<File> {
        let file = open_or_create(&self.folder.with_file_name(".tokenized.lock")).ok()?;
        file.lock().ok().map(|()| file)
    }
}

impl Lease {
    fn take(folder: &Path) -> Self {
        let path = folder.join(LEASE);
        let held = open_or_create(&path).or_else(|_| File::open(&path)).ok().inspect(|file| {
            files::hold(file);
            let _ = file.set_modified(SystemTime::now());
        });
        Self { _held: held }
    }
}

impl Draft {
    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// Where neox8 keeps what it can make again: `NEOX8_CACHE`, or `neox8` in the user's cache folder.
pub fn cache_folder() -> Result<PathBuf> {
    env::var_os("NEOX8_CACHE")
        .filter(|root| !root.is_empty())
        .map(|root| files::expand_home(root.into()))
        .or_else(|| Some(dirs::cache_dir()?.join("neox8")))
        .ok_or_else(|| Error::Invalid("this user has no cache folder; set NEOX8_CACHE".into()))
}

fn limit() -> Result<u64> {
    let Some(text) = env::var_os(LIMIT_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_LIMIT.as_u64());
    };
    text.to_string_lossy().trim().parse().map(|size: ByteSize| size.as_u64()).map_err(|_| {
        Error::Invalid(format!("{LIMIT_VARIABLE} is {text:?}, and not a size such as 50GiB"))
    })
}

fn is_draft(folder: &Path) -> bool {
    folder.extension().is_some_and(|extension| extension == "partial")
}

/// Whether `folder` is gone.
fn remove_if_unused(folder: &Path) -> bool {
    open_or_create(&folder.join(LEASE)).is_ok_and(|lease| files::is_abandoned(&lease))
        && fs::remove_dir_all(folder).is_ok()
}

fn last_use(entry: &Path) -> Option<SystemTime> {
    entry.join(LEASE).metadata().and_then(|lease| lease.modified()).ok()
}

fn size(entry: &Path) -> u64 {
    let files = fs::read_dir(entry).into_iter().flatten().flatten();
    files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}

#[cfg(all(test, unix))]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Adds an entry of 100 bytes, last used on the `day`th day of 1970.
    fn add(store: &Store, name: char, day: u64) -> Lease {
        let (draft, entry) = (store.draft().unwrap(), store.entry(&name.to_string().repeat(64)));
        fs::write(draft.path().join("tokens"), [0; 100]).unwrap();
        let lease = store.publish(draft, &entry).unwrap();
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(day * 86_400);
        open_or_create(&entry.join(LEASE)).unwrap().set_modified(time).unwrap();
        lease
    }

    fn initials(store: &Store) -> String {
        let name = |folder: PathBuf| folder.file_name().unwrap().as_encoded_bytes()[0];
        let mut initials: Vec<_> = store.folders().map(name).collect();
        initials.sort();
        String::from_utf8(initials).unwrap()
    }

    #[test]
    fn the_longest_unused_entries_go_first_and_none_that_is_in_use() {
        let root = tempfile::tempdir().unwrap();
        let store = Store { limit: 300, ..Store::open(Some(root.path())).unwrap() };
        fs::create_dir(store.entry("mine")).unwrap();
        let oldest = add(&store, 'a', 1);
        add(&store, 'b', 2);
        add(&store, 'c', 3);
        store.lease(&store.entry(&"b".repeat(64))).unwrap();
        add(&store, 'd', 4);
        assert_eq!(initials(&store), "abd");
        drop(oldest);
        add(&store, 'e', 5);
        assert_eq!(initials(&store), "bde");
        add(&Store { limit: 0, folder: store.folder.clone() }, 'f', 6);
        assert_eq!(initials(&store), "f");
        assert!(store.entry("mine").exists());
    }

    #[test]
    fn a_draft_stays_for_as_long_as_its_maker_lives() {
        let root = tempfile::tempdir().unwrap();
        let open = || Store::open(Some(root.path())).unwrap();
        let Draft { lease, folder } = open().draft().unwrap();
        open();
        assert!(folder.path().exists());
        drop(lease);
        open();
        assert!(!folder.path().exists());
    }
}

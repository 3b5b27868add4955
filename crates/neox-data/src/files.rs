//! File handling that the readers, the writers and both caches share.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

use tempfile::NamedTempFile;

use crate::{Error, Result};

/// Enough for the tokens and labels of any real blend.
const OPEN_FILES_WANTED: u64 = 1 << 16;

/// The length of the random part of a draft's name.
const RANDOM_LEN: usize = 6;

/// Appends to the last component. `with_extension` would eat the tail of a prefix like `pile.v2`.
pub(crate) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// `paths` as a message lists them.
pub(crate) fn names(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(", ")
}

/// Opens a regular file, and gives its length.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).map_err(Error::reading(path))?;
    if metadata.is_dir() {
        return Err(Error::file(path, "this is a folder, not a file"));
    }
    if !metadata.is_file() {
        return Err(Error::file(path, "this is a pipe or a device; save it as a file first"));
    }
    Ok((File::open(path).map_err(Error::reading(path))?, metadata.len()))
}

/// Opens a file to read and write, and keeps what it holds.
pub(crate) fn open_or_create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// Raises the limit on open files, which often starts at 256 or 1024. Where the system refuses,
/// the file that is one too many says so.
pub(crate) fn allow_many_open() {
    static RAISED: Once = Once::new();
    RAISED.call_once(|| drop(rlimit::increase_nofile_limit(OPEN_FILES_WANTED)));
}

/// The `len` bytes at `offset`, which the file had when it was opened. Threads may share the file.
pub(crate) fn read_at(file: &File, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; len], 0);
    while filled < len {
        match read_some_at(file, offset + filled as u64, &mut bytes[filled..]) {
            Ok(0) => return Err(io::Error::other("it was cut short while it was in use")),
            Ok(read) => filled += read,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}

/// One read at `offset`, whatever the file's own position.
pub(crate) fn read_some_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset);
}

/// `path` with the home folder for a leading `~`, which only a shell expands in a variable.
pub(crate) fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), dirs::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

pub(crate) fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(Error::changing("create the folder", path))
}

/// Creates the folder that `path` will lie in, and returns it.
pub(crate) fn create_parent(path: &Path) -> Result<&Path> {
    let parent = path.parent().unwrap_or(Path::new(""));
    create_folder(parent)?;
    Ok(parent)
}

/// Marks `file` as in use for as long as it is open, however the process ends. Where there are no
/// locks, [`is_abandoned`] cannot take one either. Those of Windows would bar our own writes.
pub(crate) fn hold(file: &File) {
    if cfg!(unix) {
        let _ = file.lock_shared();
    }
}

/// Whether no process [holds](hold) `file`. If so, none can until it is closed.
pub(crate) fn is_abandoned(file: &File) -> bool {
    cfg!(unix) && file.try_lock().is_ok()
}

/// Removes what stopped processes left of each [`PartialFile`] beside `path` whose target's name
/// `is_ours`. One that cannot be removed does no harm but for its room.
pub(crate) fn remove_drafts(path: &Path, is_ours: impl Fn(&str) -> bool) {
    let is_draft = |name: &str| {
        let parts = name.strip_suffix(".partial").and_then(|rest| rest.rsplit_once('.'));
        parts.is_some_and(|(target, random)| random.len() == RANDOM_LEN && is_ours(target))
    };
    let folder = Path::new(".").join(path.parent().unwrap_or(path));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_draft(&entry.file_name().to_string_lossy())
            && let Ok(draft) = File::options().read(true).write(true).open(entry.path())
            && is_abandoned(&draft)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// A file that takes its name only once it is whole, and is removed if dropped before.
pub(crate) struct PartialFile {
    writer: BufWriter<File>,
    file: NamedTempFile,
    pub target: PathBuf,
}

impl PartialFile {
    /// Starts `<target>.<random>.partial`, creating its folder, and removes abandoned ones.
    pub(crate) fn create(target: PathBuf) -> Result<Self> {
        let name = Path::new(target.file_name().unwrap_or_default());
        remove_drafts(&target, |other| name.to_string_lossy() == other);
        let create = |path: &Path| {
            let file = File::create_new(path)?;
            hold(&file);
            // Until it was held it looked abandoned. This error has another name tried.
            if path.exists() { Ok(file) } else { Err(io::ErrorKind::AlreadyExists.into()) }
        };
        let file = tempfile::Builder::new()
            .prefix(&with_suffix(name, "."))
            .rand_bytes(RANDOM_LEN)
            .suffix(".partial")
            // Unlike `tempfile_in`, this follows the umask, so that colleagues can read the result.
            .make_in(create_parent(&target)?, create)
            .map_err(Error::writing(&target))?;
        let handle = file.as_file().try_clone().map_err(Error::writing(&target))?;
        Ok(Self { writer: BufWriter::with_capacity(1 << 20, handle), file, target })
    }

    /// Runs `write` on the file, and names that in any error.
    pub(crate) fn write(
        &mut self,
        write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<()> {
        write(&mut self.writer).map_err(Error::writing(&self.target))
    }

    /// All that has been written, through a handle with a position of its own.
    pub(crate) fn read_back(&mut self) -> Result<BufReader<File>> {
        self.write(Write::flush)?;
        self.file.reopen().map(BufReader::new).map_err(Error::reading(&self.target))
    }

    /// Waits for the disk.
    pub(crate) fn sync(&mut self) -> Result<()> {
        self.write(|file| file.flush().and_then(|()| file.get_ref().sync_all()))
    }

    /// Waits for the disk, then gives the file its name.
    pub(crate) fn commit(mut self) -> Result<()> {
        self.sync()?;
        let failed = Error::writing(&self.target);
        self.file.persist(&self.target).map_err(|error| failed(error.error))?;
        Ok(())
    }
}

/// Writes `text` as a [`PartialFile`].
pub(crate) fn write_whole(target: PathBuf, text: &str) -> Result<()> {
    let mut file = PartialFile::create(target)?;
    file.write(|file| file.write_all(text.as_bytes()))?;
    file.commit()
}

/// Removes a file that may not be there.
pub(crate) fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Error::changing("replace", path)(error))
        }
        _ => Ok(()),
    }
}

//! The folder of a run whose command names none.

use std::path::{Path, PathBuf};
use std::{fs, io};

use lowbit_ranks::World;
use neox_config::{Config, Sources};

use crate::output::Failure;

const PARENT: &str = "runs";

/// A new folder under `runs/`. Unless it is [kept](Self::keep), it goes again: a run that is
/// refused leaves nothing behind.
pub struct RunFolder {
    pub path: PathBuf,
    /// Whether this process made it, and whether it made `runs/` too.
    made: [bool; 2],
}

impl RunFolder {
    /// Not if the config has a `save`, or `--set save=null` asks for none.
    pub fn is_wanted(config: &Config, sources: &Sources) -> bool {
        let names_save = |set: &String| set.split('=').next().map(str::trim) == Some("save");
        !config.is_set("save") && !sources.set.iter().any(names_save)
    }

    /// `None` unless one is wanted. All ranks call this, and get the same folder.
    pub fn new(world: &World, config: &Config, sources: &Sources) -> Result<Option<Self>, Failure> {
        let is_wanted = Self::is_wanted(config, sources);
        let stem =
            sources.files.first().and_then(|file| file.file_stem()?.to_str()).or(config.recipe());
        let ranks = world.ranks();
        let own = (is_wanted && ranks.rank() == 0).then(|| Self::make(stem.unwrap_or("run")));
        let path = own.iter().flatten().map(|it| it.path.to_string_lossy().into_owned());
        let leaders = ranks.exchange(path.collect::<String>().into_bytes()).swap_remove(0);
        let failure = |cause: &dyn std::fmt::Display| {
            Failure::BadInput(format!(
                "cannot make a folder for this run under {PARENT}/: {cause}; give --out, or \
                 --set save=null to save nothing"
            ))
        };
        match own {
            Some(made) => made.map(Some).map_err(|error| failure(&error)),
            None if !is_wanted => Ok(None),
            None if leaders.is_empty() => Err(failure(&"rank 0 has made none")),
            None => {
                let path = String::from_utf8_lossy(&leaders).into_owned().into();
                Ok(Some(Self { path, made: [false; 2] }))
            }
        }
    }

    /// Making a folder is what claims its name, so runs that start together get one each.
    fn make(stem: &str) -> io::Result<Self> {
        let made_parent = !Path::new(PARENT).exists();
        fs::create_dir_all(PARENT)?;
        let mut number = 1u64;
        loop {
            let path = Path::new(PARENT).join(format!("{stem}-{number}"));
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
                outcome => return outcome.map(|()| Self { path, made: [true, made_parent] }),
            }
        }
    }

    /// `config`, saving here.
    pub fn apply(&self, config: &Config) -> Result<Config, Failure> {
        Ok(config.with_settings(&[format!("save={}", serde_json::json!(self.path))])?)
    }

    pub fn keep(&mut self) {
        self.made = [false; 2];
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // What cannot be removed is an empty folder, or has become another's.
        if self.made[0] {
            let _ = fs::remove_file(self.path.join(neox_store::LOCK_FILE));
            let _ = fs::remove_dir(&self.path);
        }
        if self.made[1] {
            let _ = fs::remove_dir(PARENT);
        }
    }
}

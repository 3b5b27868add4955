//! Files from the Hugging Face hub, through the cache that its Python library uses.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod retry;
mod settings;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use crate::progress::note;
use crate::{Error, Result};
use cache::RepoCache;
use client::Client;
use download::download;
use retry::{FIRST_PAUSE, retrying};
use settings::Settings;

/// A connection to the Hugging Face hub, or to a mirror, and its cache on disk.
pub struct Hub {
    client: Client,
    cache: PathBuf,
    offline: bool,
    first_pause: Duration,
}

impl Hub {
    /// Takes its settings from the variables that the Python library reads: `HF_ENDPOINT`,
    /// `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE` and
    /// `HF_HUB_DOWNLOAD_TIMEOUT`. It uses the system's certificates and the usual proxy variables.
    pub fn from_env() -> Result<Self> {
        let settings = Settings::read(|name| env::var_os(name))?;
        Ok(Self::new(settings, ureq::Proxy::try_from_env()))
    }

    /// The same hub, never asked: only what the cache holds is found.
    pub fn offline(self) -> Self {
        Self { offline: true, ..self }
    }

    fn new(settings: Settings, proxy: Option<ureq::Proxy>) -> Self {
        let client = Client::new(&settings, proxy);
        Self { client, cache: settings.cache, offline: settings.offline, first_pause: FIRST_PAUSE }
    }

    /// The local path of file `name` in model `repo` at `revision`: a branch, a tag or a commit.
    ///
    /// It is downloaded unless the cache has its current content. If the hub cannot be asked, the
    /// cached copy serves, and a line on stderr says so. Otherwise faults of the network and the
    /// server are retried. A file that the hub does not have gives [`Error::NotOnHub`].
    pub fn file(&self, repo: &str, revision: &str, name: &str) -> Result<PathBuf> {
        let file = HubFile::new(repo, revision, name)?;
        let cache = RepoCache::new(&self.cache, repo);
        let cached = cache.find(revision, name);
        let is_absent = cached.is_none() && cache.is_absent(revision, name);
        if self.offline && is_absent {
            return Err(self.client.not_found(&file));
        } else if self.offline || (is_commit(revision) && cached.is_some()) {
            return cached.ok_or_else(|| {
                let cause = format!("HF_HUB_OFFLINE is set, and {} lacks it", self.cache.display());
                file.failed(cause, "unset that for one run, or give a path to a copy")
            });
        }

        let ask = || self.client.metadata(&file);
        // Nobody should wait for the hub where the cache has an answer.
        let has_answer = cached.is_some() || is_absent;
        let answer = if has_answer { ask() } else { retrying(self.first_pause, ask) };
        let metadata = match (answer, cached) {
            (Err(Error::Download { cause, .. }), Some(cached)) => {
                note(format_args!("using the cached {file}: {cause}"));
                return Ok(cached);
            }
            (Err(Error::Download { .. }), None) if is_absent => {
                return Err(self.client.not_found(&file));
            }
            (Err(error @ Error::NotOnHub { .. }), None) => {
                cache.record_absence(revision, name);
                return Err(error);
            }
            (metadata, _) => metadata?,
        };
        let snapshot = cache.snapshot(&metadata.commit, name);
        if !snapshot.is_file() {
            let blob = cache.blob(&metadata.etag);
            if !blob.is_file() {
                download(&self.client, &file, &metadata, &blob, self.first_pause)?;
            }
            cache.link(&metadata.commit, name, &metadata.etag)?;
        }
        cache.record_revision(revision, &metadata.commit)?;
        Ok(snapshot)
    }

    /// The first of `names` that the model has, and its local path, as [`file`](Self::file) gives.
    ///
    /// If the hub cannot be asked, the first that is cached serves.
    pub fn first_file<'a>(
        &self,
        repo: &str,
        revision: &str,
        names: &[&'a str],
    ) -> Result<(&'a str, PathBuf)> {
        let cache = RepoCache::new(&self.cache, repo);
        for (position, &name) in names.iter().enumerate() {
            match self.file(repo, revision, name) {
                Ok(path) => return Ok((name, path)),
                Err(Error::NotOnHub { .. }) => {}
                Err(Error::Download { file, cause, advice, may_pass }) => {
                    let cached = |&name: &&'a str| Some((name, cache.find(revision, name)?));
                    let Some((name, path)) = names[position + 1..].iter().find_map(cached) else {
                        return Err(Error::Download { file, cause, advice, may_pass });
                    };
                    if !self.offline {
                        note(format_args!("using the cached {name} in place of {file}: {cause}"));
                    }
                    return Ok((name, path));
                }
                Err(error) => return Err(error),
            }
        }
        let file = HubFile { repo, revision, name: &names.join(" or ") };
        Err(self.client.not_found(&file))
    }
}

/// A file on the hub, whose names are safe to use as paths in the cache.
struct HubFile<'a> {
    repo: &'a str,
    revision: &'a str,
    name: &'a str,
}

impl<'a> HubFile<'a> {
    fn new(repo: &'a str, revision: &'a str, name: &'a str) -> Result<Self> {
        if repo.split('/').count() > 2 || !repo.split('/').all(is_plain_name) {
            let cause = format!("{repo:?} is not a hub name such as EleutherAI/pythia-70m");
            return Err(Error::Invalid(cause));
        }
        for (what, path) in [("revision", revision), ("file name", name)] {
            if !path.split('/').all(stays_in_folder) {
                return Err(Error::Invalid(format!("{path:?} is not a {what} on the hub")));
            }
        }
        Ok(Self { repo, revision, name })
    }

    fn failed(&self, cause: impl fmt::Display, advice: &'static str) -> Error {
        Error::Download {
            file: self.to_string(),
            cause: cause.to_string(),
            advice,
            may_pass: false,
        }
    }

    /// A failure that is worth another try.
    fn interrupted(&self, cause: String, advice: &'static str) -> Error {
        Error::Download { file: self.to_string(), cause, advice, may_pass: true }
    }
}

impl fmt::Display for HubFile<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} of {}@{}", self.name, self.repo, self.revision)
    }
}

fn stays_in_folder(component: &str) -> bool {
    !matches!(component, "" | "." | "..") && !component.contains(['\\', ':'])
}

fn is_plain_name(name: &str) -> bool {
    stays_in_folder(name) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

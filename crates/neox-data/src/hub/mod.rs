//! Files from the Hugging Face hub, through the cache that its Python library uses.
//!
//! The `hf-hub` crate (1.0) does not serve here. It starts an interrupted download again from its
//! first byte, checks neither the size nor the SHA-256 of a file that comes over plain HTTP, takes
//! every 404 for a missing file whoever sent it, and reads no offline variable. It would also bring
//! Tokio, reqwest and the Xet client into a program that needs none of them.

mod cache;
mod client;
mod download;
mod file;
#[cfg(test)]
mod mock;
mod settings;
#[cfg(test)]
mod tests;

use std::env;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::progress::note;
use crate::{Error, Result};
use cache::RepoCache;
use client::{Answer, Client, Metadata};
use file::{HubFile, is_commit, is_hex, is_plain_name};
use settings::Settings;

/// Questions in a row that may go unanswered before the cache is taken at its word. A model has a
/// dozen files, and each could cost a timeout.
const MOST_SILENCES: u32 = 2;

/// A connection to the Hugging Face hub, or to a mirror, and its cache on disk.
pub struct Hub {
    client: Client,
    has_answered: AtomicBool,
    /// Questions that have failed since the last answer.
    silences: AtomicU32,
}

impl Hub {
    /// Takes its settings from the variables that the Python library reads, such as `HF_ENDPOINT`,
    /// `HF_TOKEN`, `HF_HOME` and `HF_HUB_OFFLINE`, and from their older names. It uses the system's
    /// certificates and the usual proxy variables.
    pub fn from_env() -> Result<Self> {
        let settings = Settings::read(|name| env::var_os(name))?;
        Ok(Self::new(settings, ureq::Proxy::try_from_env()))
    }

    /// The same hub, never asked: only what the cache holds is found.
    pub fn offline(mut self) -> Self {
        self.client.settings.offline = true;
        self
    }

    fn new(settings: Settings, proxy: Option<ureq::Proxy>) -> Self {
        let client = Client::new(settings, proxy);
        Self { client, has_answered: AtomicBool::new(false), silences: AtomicU32::new(0) }
    }

    /// The local path of file `name` in model `repo` at `revision`: a branch, a tag or a commit.
    ///
    /// It is downloaded unless the cache has its current content. If the hub cannot be asked, the
    /// cached copy serves, and a line on stderr says so. Otherwise faults of the network and the
    /// server are retried. A file that the hub does not have gives [`Error::NotOnHub`].
    pub fn file(&self, repo: &str, revision: &str, name: &str) -> Result<PathBuf> {
        self.first_file(repo, revision, &[name]).map(|(_, path)| path)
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
        let Settings { cache, endpoint, .. } = &self.client.settings;
        let cache = RepoCache::new(cache, repo);
        for (position, &name) in names.iter().enumerate() {
            let file = HubFile::new(repo, revision, name)?;
            let has_stand_in =
                names[position + 1..].iter().any(|name| cache.find(revision, name).is_some());
            if let Some(path) = self.get(&cache, &file, has_stand_in)? {
                return Ok((name, path));
            }
        }
        let file = HubFile { repo, revision, name: &names.join(" or ") }.to_string();
        Err(Error::NotOnHub { file, endpoint: endpoint.clone() })
    }

    /// Whether the model has a file that it may do without, which is then in the cache.
    ///
    /// With no hub to ask, a revision that is in the cache has just the files that are cached, as it
    /// does for transformers: `snapshot_download` leaves no record of those that a model lacks.
    pub(crate) fn fetch_optional(&self, repo: &str, revision: &str, name: &str) -> Result<bool> {
        let file = HubFile::new(repo, revision, name)?;
        let cache = RepoCache::new(&self.client.settings.cache, repo);
        // A hub that has just answered is there, and a stray failure must not hide a file.
        let can_do_without = cache.has_snapshot(revision) && !self.has_answered.load(Relaxed);
        Ok(self.get(&cache, &file, can_do_without)?.is_some())
    }

    /// The paths of what a model has in `folder`, for fetching it.
    ///
    /// There are none if the hub cannot be asked or gives no lists, as some mirrors do not. As for
    /// transformers, the folder then has just the files that are cached.
    pub(crate) fn list(&self, repo: &str, revision: &str, folder: &str) -> Result<Vec<String>> {
        let folder = HubFile::new(repo, revision, folder)?;
        if self.client.settings.offline || !self.has_answered.load(Relaxed) {
            return Ok(Vec::new());
        }
        self.client.retrying(|| self.client.list(&folder)).or_else(|error| match error {
            Error::Download { cause, .. } => {
                note(format_args!("using what is cached of {folder}: {cause}"));
                Ok(Vec::new())
            }
            error => Err(error),
        })
    }

    /// None if the model lacks the file, or if nobody knows and the caller `can_do_without`.
    fn get(
        &self,
        cache: &RepoCache,
        file: &HubFile,
        can_do_without: bool,
    ) -> Result<Option<PathBuf>> {
        let HubFile { repo, revision, name } = *file;
        let Settings { offline, cache: folder, .. } = &self.client.settings;
        let cached = cache.find(revision, name);
        let is_known = cached.is_some() || cache.is_absent(revision, name);
        let (cache_serves, silences) = (is_known || can_do_without, self.silences.load(Relaxed));
        if cache_serves && (*offline || silences >= MOST_SILENCES)
            || is_commit(revision) && cached.is_some()
        {
            return Ok(cached);
        } else if *offline {
            let cause = format!(
                "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set, and {} lacks it",
                folder.display()
            );
            return Err(file.failed(cause, "unset that for one run, or give a path to a copy"));
        }

        // Nobody should wait for the hub where the cache has an answer.
        match self.ask(file, !(is_known || can_do_without && silences > 0)) {
            Ok(Answer::Found(metadata)) => self.fetch(cache, file, &metadata).map(Some),
            Ok(Answer::Lacks { commit }) => {
                commit.inspect(|commit| cache.record_absence(revision, commit, name));
                Ok(None)
            }
            Ok(Answer::NotFound) => Ok(cached.inspect(|_| {
                note(format_args!("using the cached {file}: the answer was 404 Not Found"));
            })),
            Err(Error::Download { cause, .. }) if cache_serves => {
                if silences == 0 {
                    note(format_args!("using the cached files of {repo}@{revision}: {cause}"));
                }
                Ok(cached)
            }
            Err(error) => Err(error),
        }
    }

    fn ask(&self, file: &HubFile, retries: bool) -> Result<Answer> {
        let ask = || self.client.metadata(file);
        let answer = if retries { self.client.retrying(ask) } else { ask() };
        match answer {
            Ok(_) => {
                self.has_answered.store(true, Relaxed);
                self.silences.store(0, Relaxed);
            }
            Err(_) => drop(self.silences.fetch_add(1, Relaxed)),
        }
        answer
    }

    /// Puts a file that the hub has into the cache, if it is not there.
    fn fetch(&self, cache: &RepoCache, file: &HubFile, metadata: &Metadata) -> Result<PathBuf> {
        let Metadata { commit, etag, .. } = metadata;
        let (snapshot, blob) = (cache.snapshot(commit, file.name), cache.blob(etag));
        if !snapshot.is_file() {
            let _lock = cache.lock(etag, file)?;
            if !blob.is_file() {
                self.client.download(file, metadata, &blob)?;
            }
            cache.link(commit, file.name, etag)?;
        }
        cache.forget_absence(commit, file.name);
        cache.record_revision(file.revision, commit)?;
        Ok(snapshot)
    }
}

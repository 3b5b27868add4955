//! The name of a file on the hub, and the forms that its parts may take.

use std::fmt;

use crate::{Error, Result};

/// A file on the hub, whose names are safe to use as paths in the cache.
pub(super) struct HubFile<'a> {
    pub repo: &'a str,
    pub revision: &'a str,
    pub name: &'a str,
}

impl<'a> HubFile<'a> {
    pub(super) fn new(repo: &'a str, revision: &'a str, name: &'a str) -> Result<Self> {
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

    pub(super) fn failed(&self, cause: impl fmt::Display, advice: &'static str) -> Error {
        let (file, cause) = (self.to_string(), cause.to_string());
        Error::Download { file, cause, advice, may_pass: false }
    }

    /// A failure that is worth another try.
    pub(super) fn interrupted(&self, cause: String, advice: &'static str) -> Error {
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

pub(super) fn is_plain_name(name: &str) -> bool {
    stays_in_folder(name) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub(super) fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

//! One file's content, checked, over as many connections and processes as it takes.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use indicatif::{HumanBytes, ProgressBar};
use sha2::{Digest, Sha256};

use super::client::{Client, Metadata};
use super::{HubFile, is_hex};
use crate::files::{create_parent, open_or_create, remove_if_present, with_suffix};
use crate::progress::{byte_bar, note};
use crate::{Error, Result};

/// Bytes from which a download is announced.
const LARGE: u64 = 10 << 20;
const TRY_AGAIN: &str = "try again, and check any proxy or mirror if it recurs";

impl Client {
    /// Makes `blob` the file that `metadata` describes. The caller holds the blob's lock.
    ///
    /// What has come so far is in `<blob>.incomplete`. Where a checksum can vouch for that, it
    /// outlives a failure or a kill, and the next download goes on from it.
    pub(super) fn download(&self, file: &HubFile, metadata: &Metadata, blob: &Path) -> Result<()> {
        let draft = &with_suffix(blob, ".incomplete");
        let resumable = metadata.size.filter(|_| checksum(metadata).is_some());
        let mut received = Received::open(draft, resumable, file, metadata)?;
        let is_resumed = received.size > 0;
        if let Err(error) = received.complete(self, file, metadata) {
            // A full disk needs its room back.
            if resumable.is_none() || received.size == 0 || matches!(error, Error::Write { .. }) {
                remove_if_present(draft)?;
            }
            return Err(error);
        }
        let Some(fault) = received.fault(metadata) else {
            return received.commit(blob);
        };
        drop(received);
        remove_if_present(draft)?;
        match is_resumed {
            // A power cut may have spoilt the part that was kept.
            true => self.download(file, metadata, blob),
            false => Err(file.failed(fault, TRY_AGAIN)),
        }
    }
}

/// The tag of a large file is its SHA-256.
fn checksum(metadata: &Metadata) -> Option<&str> {
    is_hex(&metadata.etag, 64).then_some(&metadata.etag)
}

/// The start of a file.
///
/// Some cluster file systems grant every lock. So bytes are written at their offsets and never
/// appended, and two processes in one draft only repeat each other.
struct Received<'a> {
    draft: &'a Path,
    output: File,
    digest: Sha256,
    size: u64,
    progress: ProgressBar,
}

impl<'a> Received<'a> {
    /// Takes up to `keep` bytes from an earlier download.
    fn open(draft: &'a Path, keep: Option<u64>, file: &HubFile, whole: &Metadata) -> Result<Self> {
        create_parent(draft)?;
        let output = open_or_create(draft).map_err(Error::writing(draft))?;
        let mut digest = Sha256::new();
        let size = io::copy(&mut (&output).take(keep.unwrap_or(0)), &mut digest)
            .map_err(Error::reading(draft))?;
        let progress = byte_bar(file.name.to_owned(), whole.size).with_position(size);
        // A log has no bar, and would otherwise be silent for minutes.
        if let Some(total) = whole.size.filter(|&total| total > LARGE && progress.is_hidden()) {
            note(format_args!("downloading {file} ({} to go)", HumanBytes(total - size)));
        }
        Ok(Self { draft, output, digest, size, progress })
    }

    fn complete(&mut self, client: &Client, file: &HubFile, metadata: &Metadata) -> Result<()> {
        let is_whole = |size| metadata.size.is_some_and(|whole| size >= whole);
        let (mut furthest, mut is_done) = (self.size, is_whole(self.size));
        // Only attempts that get no further count against the retries.
        let mut attempt = || match self.extend(client, file, &metadata.commit) {
            Err(Error::Download { may_pass: true, .. }) if self.size > furthest => {
                furthest = self.size;
                Ok(is_whole(furthest))
            }
            outcome => outcome.map(|()| true),
        };
        while !is_done {
            is_done = client.retrying(&mut attempt)?;
        }
        Ok(())
    }

    /// Asks for the rest, and keeps what comes of it.
    fn extend(&mut self, client: &Client, file: &HubFile, commit: &str) -> Result<()> {
        let cannot_write = Error::writing(self.draft);
        let (mut body, is_whole) = client.content(file, commit, self.size)?;
        if is_whole {
            self.output.rewind().map_err(&cannot_write)?;
            (self.digest, self.size) = (Sha256::new(), 0);
        }
        let mut buffer = vec![0; 256 << 10];
        loop {
            let read = body.read(&mut buffer).map_err(|error| {
                file.interrupted(format!("the download broke off: {error}"), TRY_AGAIN)
            })?;
            if read == 0 {
                return Ok(());
            }
            self.output.write_all(&buffer[..read]).map_err(&cannot_write)?;
            self.digest.update(&buffer[..read]);
            self.size += read as u64;
            self.progress.set_position(self.size);
        }
    }

    /// Why this is not the file that `metadata` describes.
    fn fault(&self, metadata: &Metadata) -> Option<String> {
        if let Some(expected) = metadata.size.filter(|&expected| expected != self.size) {
            return Some(format!("got {} bytes in place of {expected}", self.size));
        }
        let found = format!("{:x}", self.digest.clone().finalize());
        checksum(metadata)
            .is_some_and(|expected| expected != found)
            .then(|| "the download does not match its checksum".to_owned())
    }

    fn commit(self, blob: &Path) -> Result<()> {
        let Self { draft, output, size, .. } = self;
        output.set_len(size).and_then(|()| output.sync_all()).map_err(Error::writing(draft))?;
        drop(output);
        match fs::rename(draft, blob) {
            // Another process in the same draft was first.
            Err(_) if blob.is_file() => Ok(()),
            renamed => renamed.map_err(Error::writing(blob)),
        }
    }
}

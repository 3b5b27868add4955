//! One file's content, checked, over as many connections as it takes.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar};
use sha2::{Digest, Sha256};

use super::client::{Client, Metadata};
use super::retry::retrying;
use super::{HubFile, is_hex};
use crate::files::PartialFile;
use crate::progress::{byte_bar, note};
use crate::{Error, Result};

/// Bytes from which a download is announced.
const LARGE: u64 = 10 << 20;
const TRY_AGAIN: &str = "try again, and check any proxy or mirror if it recurs";

/// Makes `blob` the file that `metadata` describes, or leaves nothing.
pub(super) fn download(
    client: &Client,
    file: &HubFile,
    metadata: &Metadata,
    blob: &Path,
    first_pause: Duration,
) -> Result<()> {
    let partial = PartialFile::create(blob.to_owned())?;
    let progress = byte_bar(file.name.to_owned(), metadata.size);
    // A log has no bar, and would otherwise be silent for minutes.
    if let Some(size) = metadata.size.filter(|&size| size > LARGE && progress.is_hidden()) {
        note(format_args!("downloading {file} ({})", HumanBytes(size)));
    }
    let (output, digest) = (partial.handle()?, Sha256::new());
    let mut received = Received { blob, output, digest, size: 0, progress };
    let mut furthest = 0;
    // Only attempts that get no further count against the retries.
    let mut attempt = || match received.extend(client, file, &metadata.commit) {
        Err(Error::Download { may_pass: true, .. }) if received.size > furthest => {
            furthest = received.size;
            Ok(metadata.size.is_some_and(|size| furthest >= size))
        }
        outcome => outcome.map(|()| true),
    };
    while !retrying(first_pause, &mut attempt)? {}

    let Received { digest, size, .. } = received;
    if let Some(expected) = metadata.size.filter(|&expected| expected != size) {
        return Err(file.failed(format!("got {size} bytes in place of {expected}"), TRY_AGAIN));
    }
    // The tag of a large file is its SHA-256.
    if is_hex(&metadata.etag, 64) && format!("{:x}", digest.finalize()) != metadata.etag {
        return Err(file.failed("the download does not match its checksum", TRY_AGAIN));
    }
    partial.commit()
}

/// The start of a file.
struct Received<'a> {
    blob: &'a Path,
    output: File,
    digest: Sha256,
    size: u64,
    progress: ProgressBar,
}

impl Received<'_> {
    /// Asks for the rest, and keeps what comes of it.
    fn extend(&mut self, client: &Client, file: &HubFile, commit: &str) -> Result<()> {
        let cannot_write = Error::writing(self.blob);
        let (mut body, is_whole) = client.content(file, commit, self.size)?;
        if is_whole {
            self.output.set_len(0).and_then(|()| self.output.rewind()).map_err(&cannot_write)?;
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
}

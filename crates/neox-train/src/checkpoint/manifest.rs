//! `manifest.json`: what a checkpoint holds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use burn_lowbit::Header;
use serde::{Deserialize, Serialize};

use super::Description;

pub(super) const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format_version: u32,
    pub step: u64,
    pub skips_in_a_row: u32,
    #[serde(flatten)]
    pub description: Description,
    pub files: BTreeMap<String, Checksum>,
    pub optimizer: Header,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Checksum {
    bytes: u64,
    crc32: u32,
}

impl Checksum {
    pub fn of(path: &Path) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
        let (mut hasher, mut bytes) = (crc32fast::Hasher::new(), 0);
        loop {
            let piece = reader.fill_buf()?;
            let length = piece.len();
            if length == 0 {
                return Ok(Self { bytes, crc32: hasher.finalize() });
            }
            hasher.update(piece);
            bytes += length as u64;
            reader.consume(length);
        }
    }
}

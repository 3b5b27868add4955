//! `manifest.json`: what a checkpoint holds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::RangeInclusive;
use std::path::Path;

use burn_lowbit::optim::Header;
use neox_config::Steps;
use serde::{Deserialize, Serialize};

use super::Description;
use super::names::{CONFIG, MANIFEST, MODEL, is_plain_name};

const NEWEST_VERSION: u64 = 3;
/// A model of a thousand layers has a manifest of 3 MB.
const MOST_BYTES: u64 = 64 << 20;
/// What stands before the last value of every version's manifest: the CRC-32 of all before it.
const SEAL: &[u8] = b",\n  \"crc32\": ";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format_version: u32,
    #[serde(flatten)]
    pub position: Position,
    /// Absent from the checkpoints of the first release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// That of these weights, once they have been validated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub valid_loss: Option<f64>,
    #[serde(flatten)]
    pub description: Description,
    pub files: BTreeMap<String, Checksum>,
    pub optimizer: Header,
}

/// How far a run has come. The place in the data and every random draw follow from the step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    /// Steps done, those that were skipped or passed over included.
    pub step: u64,
    /// How many of the last of them were skipped.
    pub skips_in_a_row: u32,
    /// For each rollback so far, the steps that are not to be trained.
    pub passed_over: Vec<RangeInclusive<u64>>,
    /// The loss before any update.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_loss: Option<f64>,
    /// The one that the run is in, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spike: Option<Spike>,
    /// The best validation so far, in a run that may stop early.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lowest: Option<Lowest>,
}

/// A run's lowest validation loss.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lowest {
    /// The first step that had it.
    pub step: u64,
    /// The loss.
    pub loss: f64,
}

impl Position {
    /// Whether a run of these `steps` stops early here, given its validation `loss`.
    ///
    /// The answer is the same before and after that loss has been taken into `lowest`, so a checkpoint
    /// may be saved at either moment.
    pub fn stops_early(&self, steps: Steps, loss: f64) -> bool {
        let (every, is_due) = (steps.eval_interval, self.step.is_multiple_of(steps.eval_interval));
        self.lowest.zip(steps.patience).is_some_and(|(lowest, patience)| {
            let waited = (self.step / every).saturating_sub(lowest.step / every);
            is_due && self.step < steps.train && loss >= lowest.loss && waited >= patience
        })
    }
}

/// Steps in a row whose loss is above that of an untrained model, or is not finite.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spike {
    /// The first of them.
    pub first_step: u64,
    /// The sum of what the finite ones are above it by, in units of the untrained loss.
    pub excess: f64,
}

impl Spike {
    /// The last step whose weights have given a healthy loss. A step's loss is that of the weights
    /// before its update.
    pub fn last_healthy(self) -> u64 {
        self.first_step.saturating_sub(2)
    }
}

/// How long a checkpoint stays, unless it is the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retention {
    /// Until there is a later one.
    Rolling,
    /// While it is among the last `keep_last_n_checkpoints`.
    Recent,
    /// For good: a finished model, or one of `extra_save_iters`.
    Permanent,
}

/// Why a file of a checkpoint is of no use.
#[derive(Debug)]
pub(super) enum Flaw {
    /// It is not as it was written, so an earlier checkpoint may stand in.
    Damaged(String),
    /// It may well be whole. Going back would throw work away for a fault that can be mended.
    Unreadable(String),
}

impl From<io::Error> for Flaw {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Damaged("it is missing".to_owned()),
            _ => Self::Unreadable(error.to_string()),
        }
    }
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self, Flaw> {
        let mut bytes = Vec::new();
        let file = File::open(folder.join(MANIFEST))?;
        if file.metadata()?.len() > MOST_BYTES {
            return Err(Flaw::Damaged(format!("it is over the limit of {MOST_BYTES} bytes")));
        }
        file.take(MOST_BYTES).read_to_end(&mut bytes)?;
        Self::parse(&bytes)
    }

    pub fn to_bytes(&self) -> serde_json::Result<Vec<u8>> {
        let text = serde_json::to_string_pretty(self)?;
        Ok(sealed(text.strip_suffix("\n}").expect("a manifest is an object").as_bytes()))
    }

    /// The seal comes first, so that a flipped bit does not pass for another version.
    fn parse(bytes: &[u8]) -> Result<Self, Flaw> {
        if before_seal(bytes).is_none_or(|fields| sealed(fields) != bytes) {
            return Err(Flaw::Damaged("it does not match its checksum".to_owned()));
        }
        Self::parse_whole(bytes).map_err(Flaw::Unreadable)
    }

    fn parse_whole(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u64,
        }
        let Versioned { format_version } =
            serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if !(1..=NEWEST_VERSION).contains(&format_version) {
            return Err(format!(
                "its format version is {format_version}, and this neox8 reads 1 to {NEWEST_VERSION}"
            ));
        }
        let manifest: Self = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if let Some(name) = manifest.files.keys().find(|name| !is_plain_name(name)) {
            return Err(format!("it lists {name:?}, which is not a file of its folder"));
        }
        let mut required = [MODEL, CONFIG].into_iter();
        if let Some(name) = required.find(|&name| !manifest.files.contains_key(name)) {
            return Err(format!("it does not list {name}"));
        }
        manifest.description.check()?;
        Ok(manifest)
    }
}

/// `fields` is a JSON object less its closing brace.
fn sealed(fields: &[u8]) -> Vec<u8> {
    [fields, SEAL, format!("{}\n}}\n", crc32fast::hash(fields)).as_bytes()].concat()
}

fn before_seal(bytes: &[u8]) -> Option<&[u8]> {
    bytes.windows(SEAL.len()).rposition(|window| window == SEAL).map(|end| &bytes[..end])
}

/// Reads `bytes` as a manifest, having mended or added its seal. This is for fuzzing, which would
/// otherwise never get past the checksum.
#[doc(hidden)]
pub fn check_manifest(bytes: &[u8]) -> Result<(), String> {
    match Manifest::parse(&sealed(before_seal(bytes).unwrap_or(bytes))) {
        Ok(_) => Ok(()),
        Err(Flaw::Damaged(problem) | Flaw::Unreadable(problem)) => Err(problem),
    }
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

    pub fn verify(&self, path: &Path) -> Result<(), Flaw> {
        let (found, written) = (path.metadata()?.len(), self.bytes);
        if found != written {
            Err(Flaw::Damaged(format!("it has {found} bytes, and was written with {written}")))
        } else if Self::of(path)? != *self {
            Err(Flaw::Damaged("it does not match its checksum".to_owned()))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests;

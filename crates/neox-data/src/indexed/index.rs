//! Reading an `.idx`, into about four bytes a document.

use std::fs::File;
use std::path::Path;

use super::layout::{HEADER_LEN, Header, IdType};
use crate::files::read_at;
use crate::{Error, Result};

/// No order of samples holds more.
const MAX_DOCUMENTS: u64 = 1 << 30;
/// Documents from one recorded start to the next.
const MILESTONE_SPACING: usize = 64;
/// Documents that are read at a time.
const BLOCK_LEN: usize = 1 << 14;

/// Where each document of a pair lies, in tokens.
#[derive(Debug)]
pub(super) struct Index {
    pub id_type: IdType,
    pub lengths: Vec<u32>,
    pub tokens: u64,
    /// Where every [`MILESTONE_SPACING`]th document starts.
    milestones: Vec<u64>,
}

impl Index {
    /// Reads the whole `file`, which has `size` bytes, and checks that documents lie back to back.
    pub(super) fn read(file: &File, size: u64, path: &Path) -> Result<Self> {
        let read = |offset, len| read_at(file, offset, len).map_err(Error::reading(path));
        let refuse = |cause| Error::file(path, cause);
        let start = read(0, size.min(HEADER_LEN as u64) as usize)?;
        let Header { id_type, documents } = Header::parse(&start, size).map_err(refuse)?;
        if documents > MAX_DOCUMENTS {
            return Err(refuse(format!(
                "its {documents} documents are over the limit of {MAX_DOCUMENTS}"
            )));
        }
        let mut index = Self { id_type, lengths: Vec::new(), tokens: 0, milestones: Vec::new() };
        index.lengths.try_reserve_exact(documents as usize).map_err(|_| {
            refuse(format!("there is not enough memory for its {documents} documents"))
        })?;
        for first in (0..documents).step_by(BLOCK_LEN) {
            let count = BLOCK_LEN.min((documents - first) as usize);
            let lengths = read(HEADER_LEN as u64 + 4 * first, 4 * count)?;
            let offsets = read(HEADER_LEN as u64 + 4 * documents + 8 * first, 8 * count)?;
            for (&length, &offset) in lengths.as_chunks().0.iter().zip(offsets.as_chunks().0) {
                index
                    .push(i32::from_le_bytes(length), u64::from_le_bytes(offset))
                    .map_err(refuse)?;
            }
        }
        Ok(index)
    }

    fn push(&mut self, length: i32, offset: u64) -> Result<(), String> {
        let (document, end) = (self.lengths.len(), self.bytes());
        let length = u32::try_from(length)
            .map_err(|_| format!("damaged: document {document} has a negative length"))?;
        if offset != end {
            return Err(format!(
                "damaged: document {document} starts at byte {offset}, \
                 but those before it end at {end}"
            ));
        }
        if document.is_multiple_of(MILESTONE_SPACING) {
            self.milestones.push(self.tokens);
        }
        self.lengths.push(length);
        self.tokens += u64::from(length);
        Ok(())
    }

    /// The size of the `.bin`. The limit on documents keeps it under 2^64.
    pub(super) fn bytes(&self) -> u64 {
        self.tokens * self.id_type.width() as u64
    }

    /// The tokens before `document`.
    pub(super) fn start_of(&self, document: usize) -> u64 {
        let milestone = document / MILESTONE_SPACING;
        let between = &self.lengths[milestone * MILESTONE_SPACING..document];
        self.milestones[milestone] + between.iter().copied().map(u64::from).sum::<u64>()
    }

    /// A document that starts shortly before token number `position`, and the tokens between them.
    pub(super) fn locate(&self, position: u64) -> (usize, u64) {
        let milestone = self.milestones.partition_point(|&start| start <= position) - 1;
        (milestone * MILESTONE_SPACING, position - self.milestones[milestone])
    }
}

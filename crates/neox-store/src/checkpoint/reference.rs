//! All that a DPO run keeps of its reference model.

use neox_data::MicroBatch;

/// A digest and an FP32 number.
const ENTRY_BYTES: usize = 12;

/// The log-probability of each answer under the model that the run started from.
///
/// An answer is found by [its content](MicroBatch::digests). So no value can be paired with another
/// answer than its own, whatever becomes of the files, their order or the length of a sample.
#[derive(Clone, Debug, Default)]
pub struct Reference {
    /// Ascending, and each once.
    entries: Vec<(u64, f32)>,
}

impl Reference {
    /// From digests and their log-probabilities. Of those with one digest, the first counts.
    pub fn new(mut entries: Vec<(u64, f32)>) -> Self {
        entries.sort_by_key(|&(digest, _)| digest);
        entries.dedup_by_key(|&mut (digest, _)| digest);
        Self { entries }
    }

    /// That of each of the batch's answers, which is 0 for padding; `None` if it lacks any.
    pub fn of(&self, batch: &MicroBatch) -> Option<Vec<f32>> {
        let find = |digest| {
            let place = self.entries.binary_search_by_key(&digest, |&(digest, _)| digest);
            place.ok().map(|place| self.entries[place].1)
        };
        batch.digests().map(|digest| digest.map_or(Some(0.0), find)).collect()
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let bytes = |(digest, value): &(u64, f32)| {
            digest.to_le_bytes().into_iter().chain(value.to_le_bytes())
        };
        self.entries.iter().flat_map(bytes).collect()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        let entry = |&[digest @ .., a, b, c, d]: &[u8; ENTRY_BYTES]| {
            (u64::from_le_bytes(digest), f32::from_le_bytes([a, b, c, d]))
        };
        Self::new(bytes.as_chunks().0.iter().map(entry).collect())
    }
}

//! What an order of samples is made from.

use std::ops::Range;
use std::sync::Arc;

use crate::Corpus;

/// All that fixes [`Samples`](crate::Samples), besides the documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleOrder {
    /// Samples that the run will ask for, which changes a stream's order; `None` goes by epochs.
    pub wanted: Option<u64>,
    /// Input tokens in a sample; one more is read, as the last target.
    pub seq_length: usize,
    /// Seeds every shuffle.
    pub seed: u32,
    /// Token ids from this one up are refused.
    pub vocab_size: usize,
    /// How documents become samples.
    pub packing: Packing,
    /// What becomes of an example that does not fit a sample.
    pub overlong: Overlong,
    /// A token after which the next is not counted: the end of a document, for `eod_mask_loss`.
    pub mask_after: Option<u32>,
}

impl SampleOrder {
    /// GPT-NeoX's defaults: packed, with nothing masked.
    pub fn packed(wanted: u64, seq_length: usize, seed: u32, vocab_size: usize) -> Self {
        let (wanted, packing, overlong) = (Some(wanted), Packing::Packed, Overlong::Refuse);
        Self { wanted, seq_length, seed, vocab_size, packing, overlong, mask_after: None }
    }
}

/// How documents become samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// Plain text is a stream: documents are joined, and cut wherever a sample ends. Documents with
    /// labels are examples, and packed as by [`UntilOverflow`](Self::UntilOverflow).
    Packed,
    /// A sample has as many examples as fit.
    UntilOverflow,
    /// A sample has one example. Preferences are always taken so.
    Unpacked,
    /// Plain text is a stream, and documents with labels are examples, one to a sample.
    Auto,
}

impl Packing {
    /// Whether each document of `corpus` is an example, which is whole and sees no other.
    pub fn makes_examples(self, corpus: &Corpus) -> bool {
        matches!(self, Self::UntilOverflow | Self::Unpacked)
            || corpus.has_labels()
            || corpus.has_preferences()
    }
}

/// What becomes of an example that does not fit a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlong {
    /// It is an error.
    Refuse,
    /// It loses its end.
    Cut,
    /// It is not trained on.
    LeaveOut,
}

/// A range of a corpus, which is not empty.
pub(super) struct Part {
    pub corpus: Arc<Corpus>,
    pub documents: Range<usize>,
}

impl Part {
    /// The corpus's number for one of the range's documents.
    pub fn document(&self, index: u32) -> usize {
        self.documents.start + index as usize
    }

    pub fn len_of(&self, index: u32) -> u64 {
        self.corpus.longest_side(self.document(index))
    }
}

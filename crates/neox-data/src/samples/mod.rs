//! Fixed-length samples in GPT-NeoX's order.

mod batches;
mod blend;
mod packed;
mod shuffle;
mod whole;

use std::ops::Range;
use std::sync::Arc;

use crate::sample::check_seq_length;
use crate::{Corpus, Error, Result, Sample};
pub use batches::MicroBatches;
use blend::Blend;
pub use blend::weights_by_documents;
use packed::Packed;
pub use whole::Misfits;
use whole::Whole;

/// Most entries in the lists of one order: 4 GiB, which holds two epochs of the Pile.
const MAX_ORDER_ENTRIES: u64 = 1 << 30;

/// All that fixes [`Samples`], besides the documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleOrder {
    /// Samples that the run will ask for, which changes the order; `None` is one epoch.
    pub wanted: Option<u64>,
    /// Input tokens in a sample; one more is read, as the last target.
    pub seq_length: usize,
    /// Seeds every shuffle.
    pub seed: u32,
    /// Token ids from this one up are refused.
    pub vocab_size: usize,
    /// How documents become samples.
    pub packing: Packing,
    /// A token after which the next is not counted: the end of a document, for `eod_mask_loss`.
    pub mask_after: Option<u32>,
}

impl SampleOrder {
    /// GPT-NeoX's defaults: packed, with nothing masked.
    pub fn packed(wanted: u64, seq_length: usize, seed: u32, vocab_size: usize) -> Self {
        let (wanted, packing) = (Some(wanted), Packing::Stream);
        Self { wanted, seq_length, seed, vocab_size, packing, mask_after: None }
    }
}

/// How documents become samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// `packed`: documents are joined, and cut wherever a sample ends.
    Stream,
    /// Every sample starts with a document, and is padded with tokens that are not counted.
    Whole {
        /// Whether further documents follow while they fit: `pack_until_overflow`, not `unpacked`.
        fill: bool,
        /// Whether a document longer than a sample is cut short, and not left out.
        chop: bool,
    },
}

/// Fixed-length samples in GPT-NeoX's order. The order is held in memory, a few bytes for each
/// sample and each document, and nothing is written to disk.
pub struct Samples {
    order: SampleOrder,
    kind: Kind,
}

enum Kind {
    Packed(Packed),
    Whole(Whole),
    Blend(Blend),
}

/// A range of a corpus, which is not empty.
struct Part {
    corpus: Arc<Corpus>,
    documents: Range<usize>,
}

impl Part {
    /// The corpus's number for one of the range's documents.
    fn document(&self, index: u32) -> usize {
        self.documents.start + index as usize
    }

    fn len_of(&self, index: u32) -> u64 {
        self.corpus.document_len(self.document(index))
    }
}

impl Samples {
    /// Builds the order over `documents` of `corpus`.
    ///
    /// An empty range gives [`Error::EmptyRange`], and an order of more than 2^30 entries
    /// [`Error::TooManySamples`].
    pub fn new(corpus: Arc<Corpus>, documents: Range<usize>, order: SampleOrder) -> Result<Self> {
        let (prefix, in_corpus) = (corpus.name(), corpus.documents());
        if documents.is_empty() {
            return Err(Error::EmptyRange { prefix: prefix.to_owned(), documents: in_corpus });
        }
        if documents.end > in_corpus {
            let cause =
                format!("documents {documents:?} were asked for, but there are {in_corpus}");
            return Err(Error::file(prefix, cause));
        }
        check_seq_length(order.seq_length)?;
        let part = Part { corpus, documents };
        let kind = match order.packing {
            Packing::Stream => Kind::Packed(Packed::new(part, order)?),
            Packing::Whole { fill, chop } => Kind::Whole(Whole::new(part, order, fill, chop)?),
        };
        Ok(Self { order, kind })
    }

    /// Interleaves whole corpora, each in proportion to its weight. One of weight 0 is left out.
    ///
    /// An epoch, which is what `wanted: None` asks for, has every corpus's samples once.
    pub fn blend(sources: &[(Arc<Corpus>, f64)], order: SampleOrder) -> Result<Self> {
        Ok(Self { order, kind: Kind::Blend(Blend::new(sources, order)?) })
    }

    /// The length that GPT-NeoX reports, which leaves out the last sample of each corpus, and so
    /// can be a little less than `wanted`.
    pub fn len(&self) -> u64 {
        match &self.kind {
            Kind::Blend(blend) => blend.len(),
            // GPT-NeoX has no such epochs to agree with.
            Kind::Whole(whole) if self.order.wanted.is_none() => whole.count(),
            Kind::Packed(_) | Kind::Whole(_) => self.built().saturating_sub(1),
        }
    }

    /// Whether [`len`](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Sample `index`, of `seq_length + 1` tokens. Every index below [`len`](Self::len) or below
    /// `wanted` exists.
    pub fn get(&self, index: u64) -> Result<Sample> {
        if index >= self.available() {
            return Err(self.too_few(format!("there is no sample {index}")));
        }
        let mut sample = self.read(index)?;
        if let Some(id) = self.order.mask_after {
            for (counted, &input) in sample.counted.iter_mut().zip(&sample.tokens) {
                *counted &= input != id;
            }
        }
        Ok(sample)
    }

    /// The documents that do not suit a packing of whole ones.
    pub fn misfits(&self) -> Misfits {
        match &self.kind {
            Kind::Packed(_) => Misfits::default(),
            Kind::Whole(whole) => whole.misfits,
            Kind::Blend(blend) => blend.sources().iter().map(Self::misfits).sum(),
        }
    }

    fn has_labels(&self) -> bool {
        match &self.kind {
            Kind::Packed(Packed { part, .. }) | Kind::Whole(Whole { part, .. }) => {
                part.corpus.has_labels()
            }
            Kind::Blend(blend) => blend.sources().iter().any(Self::has_labels),
        }
    }

    /// How many samples can be read.
    fn built(&self) -> u64 {
        match &self.kind {
            Kind::Packed(packed) => packed.count(),
            Kind::Whole(whole) => whole.count(),
            Kind::Blend(_) => self.available(),
        }
    }

    /// The sample that upstream's length leaves out is a whole one, so it serves when wanted.
    fn available(&self) -> u64 {
        self.len().max(self.order.wanted.unwrap_or(0))
    }

    /// An index past the end wraps around, as a blend needs.
    fn read(&self, index: u64) -> Result<Sample> {
        let index = if index < self.built() { index } else { index % self.len().max(1) };
        match &self.kind {
            Kind::Packed(packed) => packed.read(index as usize, self.order),
            Kind::Whole(whole) => whole.read(index as usize, self.order),
            Kind::Blend(blend) => blend.read(index),
        }
    }

    fn too_few(&self, request: String) -> Error {
        Error::Invalid(format!("{request}: the order has {}, counted from 0", self.available()))
    }
}

/// `0..period`, repeated to fill `len` entries.
fn cycle(period: usize, len: usize) -> Result<Vec<u32>> {
    let mut entries = Vec::new();
    entries.try_reserve_exact(len).map_err(|_| out_of_memory(len))?;
    entries.extend((0..period as u32).cycle().take(len));
    Ok(entries)
}

fn out_of_memory(entries: usize) -> Error {
    Error::TooManySamples(format!(
        "there is not enough memory for a sample order of {entries} entries"
    ))
}

fn over_the_limit(request: String) -> Error {
    Error::TooManySamples(format!(
        "{request}, and their order would be over the limit of {MAX_ORDER_ENTRIES} entries; \
         lower train_iters, eval_iters or the batch size"
    ))
}

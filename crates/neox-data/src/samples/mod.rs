//! The samples of a run, in their order: windows of a stream, or whole examples.

mod alone;
mod batches;
mod blend;
mod epoch;
mod examples;
mod packed;
mod shuffle;

use std::ops::Range;
use std::sync::Arc;

use crate::sample::check_seq_length;
use crate::{Corpus, Error, Result, Sample};
pub use batches::MicroBatches;
use blend::Blend;
pub use blend::weights_by_documents;
use epoch::Union;
use examples::Examples;
pub use examples::Misfits;
use packed::Packed;

/// Most entries in the lists of one order: 4 GiB, which holds two epochs of the Pile.
const MAX_ORDER_ENTRIES: u64 = 1 << 30;

/// All that fixes [`Samples`], besides the documents.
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
    /// A sample has one example.
    Unpacked,
}

impl Packing {
    /// Whether each document of `corpus` is an example, which is whole and sees no other.
    pub fn makes_examples(self, corpus: &Corpus) -> bool {
        self != Self::Packed || corpus.has_labels()
    }
}

/// What becomes of an example that does not fit a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlong {
    /// It is an [`Error::Overlong`].
    Refuse,
    /// It loses its end.
    Cut,
    /// It is not trained on.
    LeaveOut,
}

/// Samples in their order, which is held in memory. Nothing is written to disk.
pub struct Samples {
    order: SampleOrder,
    kind: Kind,
}

enum Kind {
    Packed(Packed),
    Examples(Examples),
    Blend(Blend),
    Union(Union),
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
    /// The order over `documents` of `corpus`. That of a stream is drawn when it is first read, so
    /// that its [size](Self::bytes) can be checked before.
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
        let makes_examples = order.packing.makes_examples(&corpus);
        let part = Part { corpus, documents };
        let kind = match makes_examples {
            true => Kind::Examples(Examples::new(part, order)?),
            false => Kind::Packed(Packed::new(part, order)?),
        };
        Ok(Self { order, kind })
    }

    /// Interleaves whole corpora, each in proportion to its weight. One of weight 0 is left out.
    ///
    /// An epoch, which is what `wanted: None` asks for, has every corpus's samples once.
    pub fn blend(sources: &[(Arc<Corpus>, f64)], order: SampleOrder) -> Result<Self> {
        let (mut sources, weights) = blend::sources(sources, order)?;
        let kind = match (sources.iter().any(Self::has_epochs), sources.len(), order.wanted) {
            (true, 1, _) => sources.remove(0).kind,
            (true, _, None) => Kind::Union(Union::new(sources, order.seed)),
            _ => Kind::Blend(Blend::new(sources, weights)),
        };
        Ok(Self { order, kind })
    }

    /// Whether they go on without end, in epochs of [`len`](Self::len) samples that each have every
    /// example once.
    pub fn has_epochs(&self) -> bool {
        matches!(self.kind, Kind::Examples(_) | Kind::Union(_))
    }

    /// Whether any of them is made of examples.
    pub fn has_examples(&self) -> bool {
        self.has_epochs() || self.sources().iter().any(Self::has_epochs)
    }

    /// The samples in an epoch. For streams it is the length that GPT-NeoX reports, which leaves
    /// out the last sample of each corpus, and so can be a little less than `wanted`.
    pub fn len(&self) -> u64 {
        match (&self.kind, self.order.wanted) {
            (Kind::Packed(packed), _) => packed.count().saturating_sub(1),
            (Kind::Examples(examples), _) => examples.count(),
            (Kind::Blend(_), Some(wanted)) if self.has_examples() => wanted,
            _ => self.sources().iter().map(Self::len).sum(),
        }
    }

    /// Whether [`len`](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Sample `index`, of up to `seq_length + 1` tokens. Every index below [`len`](Self::len) or
    /// below `wanted` exists.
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

    /// The examples that are not trained on whole.
    pub fn misfits(&self) -> Misfits {
        match &self.kind {
            Kind::Examples(examples) => examples.misfits,
            _ => self.sources().iter().map(Self::misfits).sum(),
        }
    }

    /// The memory that the order takes once it is drawn.
    pub fn bytes(&self) -> u64 {
        let own = match &self.kind {
            Kind::Packed(packed) => packed.bytes(),
            Kind::Examples(examples) => examples.bytes(),
            Kind::Blend(blend) => blend.bytes(self.available()),
            Kind::Union(union) => union.count() * size_of::<u32>() as u64,
        };
        own + self.sources().iter().map(Self::bytes).sum::<u64>()
    }

    /// Draws what has not been drawn of the order, so that no step has to wait for it.
    pub fn draw(&self) -> Result<()> {
        match &self.kind {
            Kind::Packed(packed) => packed.drawn().map(drop),
            _ => self.sources().iter().try_for_each(Self::draw),
        }
    }

    fn sources(&self) -> &[Self] {
        match &self.kind {
            Kind::Packed(_) | Kind::Examples(_) => &[],
            Kind::Blend(Blend { sources, .. }) | Kind::Union(Union { sources, .. }) => sources,
        }
    }

    /// The sample that upstream's length leaves out is a whole one, so it serves when wanted.
    fn available(&self) -> u64 {
        if self.has_epochs() { u64::MAX } else { self.len().max(self.order.wanted.unwrap_or(0)) }
    }

    /// An index past the end of a stream wraps around, as a blend needs.
    fn read(&self, index: u64) -> Result<Sample> {
        match &self.kind {
            Kind::Packed(packed) if index < packed.count() => packed.read(index),
            Kind::Packed(packed) => packed.read(index % self.len().max(1)),
            Kind::Examples(examples) => examples.read(index, self.order.vocab_size),
            Kind::Blend(blend) => blend.read(index),
            Kind::Union(union) => union.read(index),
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

//! The samples of a run, in their order: windows of a stream, or whole examples.

mod alone;
mod batches;
mod blend;
mod epoch;
mod examples;
mod order;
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
use order::Part;
pub use order::{Overlong, Packing, SampleOrder};
use packed::Packed;

/// Each source of a blend is built for this much more than its share, which changes its order.
const MARGIN: f64 = 1.005;

/// Samples in their order, which is held in memory. Nothing is written to disk.
pub struct Samples {
    order: SampleOrder,
    kind: Kind,
    has_preferences: bool,
    /// Those that a blend or a union takes its samples from.
    sources: Vec<Samples>,
}

enum Kind {
    Packed(Packed),
    Examples(Examples),
    Blend(Blend),
    Union(Union),
}

impl Samples {
    /// The order over `documents` of `corpus`. That of a stream is drawn when it is first read, so
    /// that its [size](Self::bytes) can be checked before.
    ///
    /// An empty range is an error, and an order of over 2^30 entries [`Error::TooManySamples`].
    pub fn new(corpus: Arc<Corpus>, documents: Range<usize>, order: SampleOrder) -> Result<Self> {
        let (prefix, in_corpus) = (corpus.name(), corpus.documents());
        if documents.is_empty() {
            let cause = format!(
                "this part of the split gets none of the {in_corpus} documents; \
                 give it a larger share in `split`, or use more documents"
            );
            return Err(Error::file(prefix, cause));
        }
        if documents.end > in_corpus {
            let cause =
                format!("documents {documents:?} were asked for, but there are {in_corpus}");
            return Err(Error::file(prefix, cause));
        }
        check_seq_length(order.seq_length)?;
        let (makes_examples, has_preferences) =
            (order.packing.makes_examples(&corpus), corpus.has_preferences());
        let part = Part { corpus, documents };
        let kind = match makes_examples {
            true => Kind::Examples(Examples::new(part, order)?),
            false => Kind::Packed(Packed::new(part, order)?),
        };
        Ok(Self { order, kind, has_preferences, sources: Vec::new() })
    }

    /// Interleaves whole corpora, each in proportion to its weight. One of weight 0 is left out.
    ///
    /// An epoch, which is what `wanted: None` asks for, has every corpus's samples once.
    pub fn blend(corpora: &[(Arc<Corpus>, f64)], order: SampleOrder) -> Result<Self> {
        let mut shares = blend::shares(corpora.iter().map(|&(_, weight)| weight).collect())?;
        let has_preferences = corpora.iter().any(|(corpus, _)| corpus.has_preferences());
        if let Some((other, _)) =
            corpora.iter().find(|it| it.0.has_preferences() != has_preferences)
        {
            return Err(Error::file(other.name(), "it cannot be blended with preferences"));
        }
        let mut sources = Vec::new();
        for ((corpus, _), share) in corpora.iter().zip(&shares).filter(|&(_, &share)| share > 0.0) {
            let wanted = order.wanted.map(|all| (all as f64 * share * MARGIN).ceil() as u64);
            let order = SampleOrder { wanted, ..order };
            sources.push(Self::new(corpus.clone(), 0..corpus.documents(), order)?);
        }
        if order.wanted.is_none() {
            shares = sources.iter().map(|samples| samples.len() as f64).collect();
            sources.retain(|samples| !samples.is_empty());
        }
        let lengths = sources.iter().map(Self::len).collect();
        let kind = match (sources.iter().any(Self::has_epochs), sources.len(), order.wanted) {
            (true, 1, _) => sources.remove(0).kind,
            (true, _, None) => Kind::Union(Union::new(lengths, order.seed)),
            _ => Kind::Blend(Blend::new(&shares)),
        };
        Ok(Self { order, kind, has_preferences, sources })
    }

    /// Whether they go on without end, in epochs of [`len`](Self::len) samples that each have every
    /// example once.
    pub fn has_epochs(&self) -> bool {
        matches!(self.kind, Kind::Examples(_) | Kind::Union(_))
    }

    /// Whether any of them is made of examples.
    pub fn has_examples(&self) -> bool {
        self.has_epochs() || self.sources.iter().any(Self::has_epochs)
    }

    /// The samples in an epoch. For streams it is the length that GPT-NeoX reports, which leaves
    /// out the last sample of each corpus, and so can be a little less than `wanted`.
    pub fn len(&self) -> u64 {
        match (&self.kind, self.order.wanted) {
            (Kind::Packed(packed), _) => packed.count().saturating_sub(1),
            (Kind::Examples(examples), _) => examples.count(),
            (Kind::Blend(_), Some(wanted)) if self.has_examples() => wanted,
            _ => self.sources.iter().map(Self::len).sum(),
        }
    }

    /// Whether [`len`](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Sample `index`, of up to `seq_length + 1` tokens. Every index below [`len`](Self::len) or
    /// below `wanted` exists. Of a preference, this is the chosen answer.
    pub fn get(&self, index: u64) -> Result<Sample> {
        Ok(self.sequences(index)?.swap_remove(0))
    }

    /// The [same](Self::get), followed by any rejected answer.
    pub fn sequences(&self, index: u64) -> Result<Vec<Sample>> {
        if index >= self.available() {
            return Err(self.too_few(format!("there is no sample {index}")));
        }
        Ok(self.masked(self.read(index)?))
    }

    /// How many [sequences](Self::sequences) a sample has.
    pub fn sequences_per_sample(&self) -> usize {
        1 + usize::from(self.has_preferences)
    }

    /// How many examples the order draws on, and the [sequences](Self::sequences) of each. A corpus's
    /// come shortest first, so that neighbours make a batch with little padding.
    pub fn each_example(&self) -> (u64, impl Iterator<Item = Result<Vec<Sample>>>) {
        let all = [self].into_iter().chain(&self.sources).filter_map(|it| match &it.kind {
            Kind::Examples(examples) => Some(examples),
            _ => None,
        });
        let each = all.clone().flat_map(|examples| examples.each(self.order.vocab_size));
        (all.map(Examples::examples).sum(), each.map(|sequences| Ok(self.masked(sequences?))))
    }

    fn masked(&self, mut sequences: Vec<Sample>) -> Vec<Sample> {
        if let Some(id) = self.order.mask_after {
            for Sample { tokens, counted, .. } in &mut sequences {
                counted
                    .iter_mut()
                    .zip(tokens)
                    .for_each(|(counted, input)| *counted &= *input != id);
            }
        }
        sequences
    }

    /// The examples that are not trained on whole.
    pub fn misfits(&self) -> Misfits {
        if let Kind::Examples(examples) = &self.kind {
            return examples.misfits;
        }
        let all = self.sources.iter().map(Self::misfits);
        let chopped = all.clone().map(|misfits| misfits.chopped).sum();
        Misfits { chopped, left_out: all.map(|misfits| misfits.left_out).sum() }
    }

    /// The memory that the order takes once it is drawn.
    pub fn bytes(&self) -> u64 {
        let own = match &self.kind {
            Kind::Packed(packed) => packed.bytes(),
            Kind::Examples(examples) => examples.bytes(),
            Kind::Blend(blend) => blend.bytes(self.available()),
            Kind::Union(union) => union.count() * size_of::<u32>() as u64,
        };
        own + self.sources.iter().map(Self::bytes).sum::<u64>()
    }

    /// Draws what has not been drawn of the order, so that no step has to wait for it.
    pub fn draw(&self) -> Result<()> {
        match &self.kind {
            Kind::Packed(packed) => packed.drawn().map(drop),
            _ => self.sources.iter().try_for_each(Self::draw),
        }
    }

    /// The sample that upstream's length leaves out is a whole one, so it serves when wanted.
    fn available(&self) -> u64 {
        if self.has_epochs() { u64::MAX } else { self.len().max(self.order.wanted.unwrap_or(0)) }
    }

    /// An index past the end of a stream wraps around, as a blend needs.
    fn read(&self, index: u64) -> Result<Vec<Sample>> {
        match &self.kind {
            Kind::Packed(packed) if index < packed.count() => Ok(vec![packed.read(index)?]),
            Kind::Packed(packed) => Ok(vec![packed.read(index % self.len().max(1))?]),
            Kind::Examples(examples) => examples.read(index, self.order.vocab_size),
            Kind::Blend(blend) => {
                let (source, index) = blend.locate(index);
                self.sources[source].read(index)
            }
            Kind::Union(union) => {
                let (epoch, source, place) = union.locate(index)?;
                let source = &self.sources[source];
                source.read(if source.has_epochs() { epoch * source.len() + place } else { place })
            }
        }
    }

    fn too_few(&self, request: String) -> Error {
        Error::Invalid(format!("{request}: the order has {}, counted from 0", self.available()))
    }
}

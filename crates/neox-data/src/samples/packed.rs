//! `pack_impl: packed`.
//!
//! The documents are repeated for as many epochs as the wanted samples need, shuffled as one list
//! and joined into a stream. Window `j` of the stream starts at token `j * seq_length`, and the
//! windows are shuffled in turn.

use std::sync::OnceLock;

use rand_mt::Mt;

use super::order::{Part, SampleOrder};
use super::shuffle::{Permutation, cycle, shuffle};
use crate::{Error, Result, Sample};

/// Most entries in the lists of one order: 4 GiB, which holds two epochs of the Pile.
const MAX_ORDER_ENTRIES: u64 = 1 << 30;
/// Documents from one recorded stream position to the next.
const MILESTONE_SPACING: usize = 64;

pub(super) struct Packed {
    part: Part,
    order: SampleOrder,
    /// The documents and the windows in the stream.
    lengths: (usize, usize),
    drawn: OnceLock<Drawn>,
}

pub(super) struct Drawn {
    /// The stream's documents, counted from the part's first.
    stream: Vec<u32>,
    /// Where every [`MILESTONE_SPACING`]th document starts in the stream, in tokens.
    milestones: Vec<u64>,
    /// The window that each sample is.
    windows: Permutation,
}

impl Packed {
    pub(super) fn new(part: Part, order: SampleOrder) -> Result<Self> {
        Ok(Self { lengths: lengths(&part, order)?, part, order, drawn: OnceLock::new() })
    }

    pub(super) fn count(&self) -> u64 {
        self.lengths.1 as u64
    }

    pub(super) fn bytes(&self) -> u64 {
        let (documents, windows) = self.lengths;
        let milestones = documents / MILESTONE_SPACING * size_of::<u64>();
        let windows = Permutation::entries(windows, self.wanted());
        ((documents + windows) * size_of::<u32>() + milestones) as u64
    }

    fn wanted(&self) -> usize {
        self.order.wanted.map_or(self.lengths.1, |wanted| wanted as usize)
    }

    pub(super) fn drawn(&self) -> Result<&Drawn> {
        if let Some(drawn) = self.drawn.get() {
            return Ok(drawn);
        }
        let &Self { ref part, order, lengths: (stream_len, window_count), .. } = self;
        let mut generator = Mt::new(order.seed);
        let mut stream = cycle(part.documents.len(), stream_len)?;
        shuffle(&mut stream, &mut generator);
        let windows = Permutation::new(window_count, self.wanted(), generator)?;

        let mut position = 0;
        let milestones = stream
            .chunks(MILESTONE_SPACING)
            .map(|run| {
                let start = position;
                position += run.iter().map(|&document| part.len_of(document)).sum::<u64>();
                start
            })
            .collect();
        Ok(self.drawn.get_or_init(|| Drawn { stream, milestones, windows }))
    }

    pub(super) fn read(&self, index: u64) -> Result<Sample> {
        let (Drawn { stream, milestones, windows }, order) = (self.drawn()?, self.order);
        let start = u64::from(windows.get(index as usize)?) * order.seq_length as u64;
        let milestone = milestones.partition_point(|&position| position <= start) - 1;
        let skip = start - milestones[milestone];
        let rest = stream[milestone * MILESTONE_SPACING..].iter();
        let documents = rest.map(|&document| self.part.document(document));
        let corpus = &self.part.corpus;
        Ok(corpus.read_across(documents, skip, order.seq_length + 1, order.vocab_size)?.into())
    }
}

/// The number of documents and of windows in the stream, checked before anything is allocated.
fn lengths(Part { corpus, documents }: &Part, order: SampleOrder) -> Result<(usize, usize)> {
    let tokens = corpus.tokens_in(documents.clone());
    if tokens == 0 {
        let cause = format!("documents {documents:?} hold no tokens");
        return Err(Error::file(corpus.prefix(), cause));
    }
    // A held-out part of a split is often this short, so only a whole corpus is refused.
    if corpus.tokens() <= order.seq_length as u64 {
        let cause = format!(
            "its {} tokens are less than one sample of {}; use more text, or lower seq_length",
            corpus.tokens(),
            order.seq_length + 1
        );
        return Err(Error::file(corpus.name(), cause));
    }
    let (tokens, stride) = (u128::from(tokens), order.seq_length as u128);
    let epochs = (u128::from(order.wanted.unwrap_or(0)) * stride + 1).div_ceil(tokens);
    let windows = (epochs * tokens - 1) / stride;
    let stream = epochs.saturating_mul(documents.len() as u128);
    if stream.saturating_add(windows) > MAX_ORDER_ENTRIES.into() {
        return Err(Error::TooManySamples(format!(
            "{windows} samples of {stride} tokens take {epochs} epochs over {} documents, and \
             their order would be over the limit of {MAX_ORDER_ENTRIES} entries; \
             lower train_iters, eval_iters or the batch size",
            documents.len()
        )));
    }
    Ok((stream as usize, windows as usize))
}

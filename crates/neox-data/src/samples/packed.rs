//! `pack_impl: packed`.
//!
//! The documents are repeated for as many epochs as the wanted samples need, shuffled as one list
//! and joined into a stream. Window `j` of the stream starts at token `j * seq_length`, and the
//! windows are shuffled in turn.

use rand_mt::Mt;

use super::shuffle::{Permutation, shuffle};
use super::{MAX_ORDER_ENTRIES, Part, SampleOrder, cycle, over_the_limit};
use crate::{Error, Result, Sample};

/// Documents from one recorded stream position to the next.
const MILESTONE_SPACING: usize = 64;

pub(super) struct Packed {
    pub part: Part,
    /// The stream's documents, counted from the part's first.
    stream: Vec<u32>,
    /// Where every [`MILESTONE_SPACING`]th document starts in the stream, in tokens.
    milestones: Vec<u64>,
    /// The window that each sample is.
    windows: Permutation,
}

impl Packed {
    pub(super) fn new(part: Part, order: SampleOrder) -> Result<Self> {
        let (stream_len, window_count) = lengths(&part, order)?;
        let mut generator = Mt::new(order.seed);
        let mut stream = cycle(part.documents.len(), stream_len)?;
        shuffle(&mut stream, &mut generator);
        let wanted = order.wanted.map_or(window_count, |wanted| wanted as usize);
        let windows = Permutation::new(window_count, wanted, generator)?;

        let mut position = 0;
        let milestones = stream
            .chunks(MILESTONE_SPACING)
            .map(|run| {
                let start = position;
                position += run.iter().map(|&document| part.len_of(document)).sum::<u64>();
                start
            })
            .collect();
        Ok(Self { part, stream, milestones, windows })
    }

    pub(super) fn count(&self) -> u64 {
        self.windows.len as u64
    }

    pub(super) fn read(&self, index: usize, order: SampleOrder) -> Result<Sample> {
        let start = u64::from(self.windows.get(index)?) * order.seq_length as u64;
        let milestone = self.milestones.partition_point(|&position| position <= start) - 1;
        let skip = start - self.milestones[milestone];
        let rest = self.stream[milestone * MILESTONE_SPACING..].iter();
        let documents = rest.map(|&document| self.part.document(document));
        let corpus = &self.part.corpus;
        Ok(corpus.read_across(documents, skip, order.seq_length + 1, order.vocab_size)?.into())
    }
}

/// The number of documents and of windows in the stream, checked before anything is allocated.
fn lengths(Part { corpus, documents }: &Part, order: SampleOrder) -> Result<(usize, usize)> {
    let tokens: u64 = documents.clone().map(|document| corpus.document_len(document)).sum();
    if tokens == 0 {
        return Err(Error::file(
            corpus.prefix(),
            format!("documents {documents:?} hold no tokens"),
        ));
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
        return Err(over_the_limit(format!(
            "{windows} samples of {stride} tokens take {epochs} epochs over {} documents",
            documents.len()
        )));
    }
    Ok((stream as usize, windows as usize))
}

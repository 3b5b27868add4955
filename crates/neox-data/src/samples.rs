//! GPT-NeoX's packed sample order.

use std::ops::Range;
use std::sync::Arc;

use rand_mt::Mt;

use crate::shuffle::shuffle;
use crate::{Corpus, Error, Result};

/// Most entries in the two shuffled lists together: 4 GiB, which holds two epochs of the Pile.
const MAX_ORDER_ENTRIES: u128 = 1 << 30;
/// Most token ids in one batch.
const MAX_BATCH_TOKENS: usize = 1 << 28;
/// Documents from one recorded stream position to the next.
const MILESTONE_SPACING: usize = 64;

/// All that fixes the order of [`Samples`], besides the documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleOrder {
    /// Samples that the run will ask for. It sets the number of epochs, and so changes the order.
    pub wanted: u64,
    /// Input tokens in a sample; one more is read, as the last target.
    pub seq_length: usize,
    /// Seeds both shuffles.
    pub seed: u32,
    /// Token ids from this one up are refused.
    pub vocab_size: usize,
}

/// Fixed-length samples over a range of documents, in GPT-NeoX's order.
///
/// The documents are repeated for as many epochs as the wanted samples need, shuffled as one list
/// and joined into a stream. Window `j` of the stream starts at token `j * seq_length`, and the
/// windows are shuffled in turn. The order costs four bytes a sample and about four a document an
/// epoch, and nothing is written to disk.
pub struct Samples {
    corpus: Arc<Corpus>,
    order: SampleOrder,
    first_document: usize,
    /// The stream's documents, counted from `first_document`.
    stream: Vec<u32>,
    /// Where every [`MILESTONE_SPACING`]th document starts in the stream, in tokens.
    milestones: Vec<u64>,
    /// The window that each sample is.
    windows: Vec<u32>,
}

impl Samples {
    /// Builds the order over `documents` of `corpus`.
    ///
    /// An empty range gives [`Error::EmptyRange`]. An order of more than 2^30 entries is refused
    /// before anything is allocated.
    pub fn new(corpus: Arc<Corpus>, documents: Range<usize>, order: SampleOrder) -> Result<Self> {
        let (stream_len, window_count) = order_lengths(&corpus, &documents, order)?;
        let mut generator = Mt::new(order.seed);
        let mut stream = cycle(documents.len(), stream_len)?;
        shuffle(&mut stream, &mut generator);
        let mut windows = cycle(window_count, window_count)?;
        shuffle(&mut windows, &mut generator);

        let first_document = documents.start;
        let length = |&document: &u32| corpus.document_len(first_document + document as usize);
        let mut position = 0;
        let milestones = stream
            .chunks(MILESTONE_SPACING)
            .map(|run| {
                let start = position;
                position += run.iter().map(length).sum::<u64>();
                start
            })
            .collect();
        Ok(Self { corpus, order, first_document, stream, milestones, windows })
    }

    /// The length that GPT-NeoX reports: one less than the windows in the stream, and so at worst
    /// one less than `wanted`.
    pub fn len(&self) -> u64 {
        (self.windows.len() as u64).saturating_sub(1)
    }

    /// Whether [`len`](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Sample `index`: `seq_length + 1` token ids. Every index below [`len`](Self::len) or below
    /// `wanted` exists.
    pub fn get(&self, index: u64) -> Result<Vec<u32>> {
        if index >= self.available() {
            return Err(self.too_few(format!("there is no sample {index}")));
        }
        self.read(index as usize, 1)
    }

    /// Micro batch `micro_batch_index`: `size` consecutive samples, back to back.
    ///
    /// As in GPT-NeoX's loader, a remainder of [`len`](Self::len) is dropped and the batches then
    /// repeat. Any `size` up to `wanted` works, even where `len` is one short of it.
    pub fn batch(&self, micro_batch_index: u64, size: usize) -> Result<Vec<u32>> {
        if size == 0 || size as u64 > self.available() {
            return Err(self.too_few(format!("cannot make a batch of {size} samples")));
        }
        let batches = (self.len() / size as u64).max(1);
        self.read((micro_batch_index % batches) as usize * size, size)
    }

    /// The window that upstream's length leaves out is a whole one, so it serves when wanted.
    fn available(&self) -> u64 {
        self.len().max(self.order.wanted)
    }

    fn too_few(&self, request: String) -> Error {
        let cause = format!("{request}: the order has {}, counted from 0", self.available());
        Error::file(self.corpus.prefix(), cause)
    }

    fn read(&self, first: usize, count: usize) -> Result<Vec<u32>> {
        let sample_len = self.order.seq_length + 1;
        let total = count.saturating_mul(sample_len);
        if total > MAX_BATCH_TOKENS {
            return Err(Error::Invalid(format!(
                "a batch of {count} samples of {sample_len} tokens is over the limit of \
                 {MAX_BATCH_TOKENS} tokens"
            )));
        }
        let mut ids = Vec::with_capacity(total);
        for &window in &self.windows[first..first + count] {
            self.read_window(window, &mut ids)?;
        }
        Ok(ids)
    }

    fn read_window(&self, window: u32, ids: &mut Vec<u32>) -> Result<()> {
        let seq_length = self.order.seq_length as u64;
        let start = u64::from(window) * seq_length;
        let milestone = self.milestones.partition_point(|&position| position <= start) - 1;
        let mut skip = start - self.milestones[milestone];
        let mut missing = seq_length + 1;
        for &document in &self.stream[milestone * MILESTONE_SPACING..] {
            let document = self.first_document + document as usize;
            let length = self.corpus.document_len(document);
            if skip >= length {
                skip -= length;
                continue;
            }
            let taken = missing.min(length - skip);
            self.corpus.read(document, skip..skip + taken, self.order.vocab_size as u64, ids)?;
            skip = 0;
            missing -= taken;
            if missing == 0 {
                break;
            }
        }
        Ok(())
    }
}

/// Checks the request, and gives the number of documents and of windows in the stream.
fn order_lengths(
    corpus: &Corpus,
    documents: &Range<usize>,
    SampleOrder { wanted, seq_length, .. }: SampleOrder,
) -> Result<(usize, usize)> {
    let refuse = |cause: String| Err(Error::file(corpus.prefix(), cause));
    let in_corpus = corpus.documents();
    if documents.is_empty() {
        return Err(Error::EmptyRange { prefix: corpus.prefix().to_owned(), documents: in_corpus });
    }
    if documents.end > in_corpus {
        return refuse(format!(
            "documents {documents:?} were asked for, but there are {in_corpus}"
        ));
    }
    if !(1..MAX_BATCH_TOKENS).contains(&seq_length) {
        return Err(Error::Invalid(format!(
            "seq_length is {seq_length}, but must be at least 1 and below {MAX_BATCH_TOKENS}"
        )));
    }
    let tokens: u64 = documents.clone().map(|document| corpus.document_len(document)).sum();
    if tokens == 0 {
        return refuse(format!("documents {documents:?} hold no tokens"));
    }

    let (tokens, stride) = (u128::from(tokens), seq_length as u128);
    let epochs = (u128::from(wanted) * stride + 1).div_ceil(tokens);
    let windows = (epochs * tokens - 1) / stride;
    let stream = epochs.saturating_mul(documents.len() as u128);
    if stream.saturating_add(windows) > MAX_ORDER_ENTRIES {
        return Err(Error::TooManySamples(format!(
            "{wanted} samples of {seq_length} tokens take {epochs} epochs over {} documents, and \
             their order would be over the limit of {MAX_ORDER_ENTRIES} entries; \
             lower train_iters, eval_iters or the batch size",
            documents.len()
        )));
    }
    Ok((stream as usize, windows as usize))
}

/// `0..period`, repeated to fill `len` entries.
fn cycle(period: usize, len: usize) -> Result<Vec<u32>> {
    let mut entries = Vec::new();
    entries.try_reserve_exact(len).map_err(|_| {
        Error::TooManySamples(format!(
            "there is not enough memory for a sample order of {len} entries"
        ))
    })?;
    entries.extend((0..period as u32).cycle().take(len));
    Ok(entries)
}

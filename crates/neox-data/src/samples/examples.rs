//! Samples of whole examples, which have every example once in each epoch.
//!
//! The examples are packed once, so that all epochs have the same number of samples and any of them
//! can be made without those before it. An epoch then shuffles the samples, and the examples of
//! each length among the places of that length.

use std::collections::BTreeSet;

use rand_mt::Mt;

use super::epoch::PerEpoch;
use super::order::{Overlong, Packing, Part, SampleOrder};
use super::shuffle::{cycle, permutation, shuffle};
use crate::{Corpus, Error, Result, Sample};

/// What an order holds for each example and for each sample, at its peak: two lists of each, and
/// the next epoch's beside this one's.
const BYTES_PER_ENTRY: u64 = 4 * size_of::<u32>() as u64;

/// Counts of the examples that are not trained on whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Misfits {
    /// Longer than a sample, and cut short.
    pub chopped: usize,
    /// Too long and not to be cut, or with nothing to train on within a sample's length.
    pub left_out: usize,
}

pub(super) struct Examples {
    part: Part,
    pub misfits: Misfits,
    /// The tokens that a sample has room for.
    room: u64,
    /// The examples, shortest first.
    by_length: Vec<u32>,
    /// The samples' places back to back, each as an index into `by_length`.
    places: Vec<u32>,
    /// Where each sample starts in `places`, and where the last ends.
    starts: Vec<u32>,
    epoch: PerEpoch<Epoch>,
}

struct Epoch {
    /// The example in each place.
    examples: Vec<u32>,
    /// The samples, in this epoch's order.
    samples: Vec<u32>,
}

impl Examples {
    pub(super) fn new(part: Part, order: SampleOrder) -> Result<Self> {
        let room = order.seq_length as u64 + 1;
        let (mut by_length, misfits) = survey(&part, room, order.overlong)?;
        let length = |example: u32| part.len_of(example).min(room);
        by_length.sort_by_key(|&example| length(example));

        let count = by_length.len();
        let mut places = cycle(count, count)?;
        let is_one_each = matches!(order.packing, Packing::Unpacked | Packing::Auto);
        let starts = if is_one_each || part.corpus.has_preferences() {
            cycle(count + 1, count + 1)?
        } else {
            // In a random order: by length, a sample and so a step would hold only alike examples.
            shuffle(&mut places, &mut Mt::new(order.seed));
            pack(&mut places, |place| length(by_length[place as usize]), room)
        };
        let epoch = PerEpoch::new(order.seed);
        Ok(Self { part, misfits, room, by_length, places, starts, epoch })
    }

    /// The samples in an epoch.
    pub(super) fn count(&self) -> u64 {
        self.starts.len() as u64 - 1
    }

    pub(super) fn examples(&self) -> u64 {
        self.by_length.len() as u64
    }

    pub(super) fn bytes(&self) -> u64 {
        BYTES_PER_ENTRY * (self.places.len() as u64 + self.count())
    }

    /// `index` counts on through the epochs.
    pub(super) fn read(&self, index: u64, vocab_size: usize) -> Result<Vec<Sample>> {
        let epoch = self.epoch.get(index / self.count(), |generator| self.shuffled(generator))?;
        let row = epoch.samples[(index % self.count()) as usize] as usize;
        self.join(
            &epoch.examples[self.starts[row] as usize..self.starts[row + 1] as usize],
            vocab_size,
        )
    }

    /// Each example alone, shortest first.
    pub(super) fn each(&self, vocab_size: usize) -> impl Iterator<Item = Result<Vec<Sample>>> {
        self.by_length.iter().map(move |&example| self.join(&[example], vocab_size))
    }

    /// One sequence for each side of the corpus.
    fn join(&self, examples: &[u32], vocab_size: usize) -> Result<Vec<Sample>> {
        let sequence = |side: &Corpus| {
            let mut sample = Sample::default();
            for &example in examples {
                let document = self.part.document(example);
                sample.push(side.read_across([document], 0, self.room as usize, vocab_size)?);
            }
            Ok(sample)
        };
        self.part.corpus.sides().map(sequence).collect()
    }

    fn shuffled(&self, generator: &mut Mt) -> Result<Epoch> {
        let length = |example| self.part.len_of(example).min(self.room);
        let mut by_length = self.by_length.clone();
        for alike in by_length.chunk_by_mut(|&a, &b| length(a) == length(b)) {
            shuffle(alike, generator);
        }
        let mut examples: Vec<_> = self.places.iter().map(|&at| by_length[at as usize]).collect();
        for ends in self.starts.windows(2) {
            shuffle(&mut examples[ends[0] as usize..ends[1] as usize], generator);
        }
        Ok(Epoch { examples, samples: permutation(self.count() as usize, generator)? })
    }
}

/// Puts each of `items` in turn into the fullest sample that has room for it. Returns where the
/// samples start in `items`, which are sorted by sample, and where the last ends.
fn pack(items: &mut [u32], length: impl Fn(u32) -> u64, room: u64) -> Vec<u32> {
    let shortest = items.iter().map(|&item| length(item)).min().unwrap_or(0);
    let (mut open, mut starts) = (BTreeSet::new(), vec![0]);
    let mut sample_of = vec![0; items.len()];
    for &item in &*items {
        let needed = length(item);
        let (left, sample) = open.range((needed, 0)..).next().copied().unwrap_or_else(|| {
            starts.push(0);
            (room, starts.len() as u32 - 2)
        });
        open.remove(&(left, sample));
        if left - needed >= shortest {
            open.insert((left - needed, sample));
        }
        sample_of[item as usize] = sample;
        starts[sample as usize + 1] += 1;
    }
    items.sort_unstable_by_key(|&item| (sample_of[item as usize], item));
    for sample in 1..starts.len() {
        starts[sample] += starts[sample - 1];
    }
    starts
}

/// The examples that have anything to train on, given `room` tokens for each.
fn survey(part: &Part, room: u64, overlong: Overlong) -> Result<(Vec<u32>, Misfits)> {
    if overlong == Overlong::Refuse {
        part.corpus.check_fit(part.documents.clone(), room as usize - 1)?;
    }
    let (mut usable, mut misfits) = (Vec::new(), Misfits::default());
    for example in 0..part.documents.len() as u32 {
        let (length, document) = (part.len_of(example), part.document(example));
        let mut is_taken = length <= room || overlong == Overlong::Cut;
        for side in part.corpus.sides() {
            // The first token is no target.
            is_taken =
                is_taken && side.document_len(document) > 1 && side.counts_any(document, room)?;
        }
        if is_taken {
            misfits.chopped += usize::from(length > room);
            usable.push(example);
        } else {
            misfits.left_out += 1;
        }
    }
    if usable.is_empty() {
        return Err(Error::NoTargets { examples: misfits.left_out, room });
    }
    Ok((usable, misfits))
}

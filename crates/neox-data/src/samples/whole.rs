//! `pack_impl: pack_until_overflow` and `unpacked`, whose samples start where documents do.

use rand_mt::Mt;

use super::shuffle::shuffle;
use super::{MAX_ORDER_ENTRIES, Part, SampleOrder, cycle, out_of_memory, over_the_limit};
use crate::{Error, Result, Sample};

/// What GPT-NeoX pads with.
const PADDING: u32 = 0;

/// Counts of the documents that do not suit a packing of whole ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Misfits {
    /// Longer than a sample, and cut short.
    pub chopped: usize,
    /// Too long and not to be cut, or with nothing to train on within a sample's length.
    pub left_out: usize,
}

impl std::iter::Sum for Misfits {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, next| Self {
            chopped: sum.chopped + next.chopped,
            left_out: sum.left_out + next.left_out,
        })
    }
}

pub(super) struct Whole {
    pub part: Part,
    pub misfits: Misfits,
    rows: Rows,
    /// The row that each sample is.
    shuffled: Vec<u32>,
}

impl Whole {
    pub(super) fn new(part: Part, order: SampleOrder, fill: bool, chop: bool) -> Result<Self> {
        let room = order.seq_length as u64 + 1;
        // Upstream's two packings look at different numbers of labels.
        let examined = if fill { room } else { room - 1 };
        let (usable, misfits) = survey(&part, room, examined, chop)?;
        let wanted = order.wanted.unwrap_or(0);
        // Three lists have an entry or more for each sample.
        if wanted > MAX_ORDER_ENTRIES / 3 {
            return Err(over_the_limit(format!("{wanted} samples are wanted")));
        }

        let mut generator = Mt::new(order.seed);
        let mut shuffled = cycle(wanted as usize, wanted as usize)?;
        shuffle(&mut shuffled, &mut generator);
        let mut epoch = cycle(usable.len(), usable.len())?;
        let mut rows = Rows::default();
        'epochs: loop {
            if fill {
                shuffle(&mut epoch, &mut generator);
            }
            for &document in epoch.iter().filter(|&&document| usable[document as usize]) {
                rows.push(document, part.len_of(document), if fill { room } else { 0 })?;
                if order.wanted.is_some() && rows.starts.len() as u64 > wanted {
                    break 'epochs;
                }
            }
            if order.wanted.is_none() {
                let count = rows.starts.len();
                rows.push(rows.documents[0], 1, 0)?;
                shuffled = cycle(count, count)?;
                shuffle(&mut shuffled, &mut generator);
                break;
            }
        }
        Ok(Self { part, misfits, rows, shuffled })
    }

    pub(super) fn count(&self) -> u64 {
        self.shuffled.len() as u64
    }

    pub(super) fn read(&self, index: usize, order: SampleOrder) -> Result<Sample> {
        let (row, room) = (self.shuffled[index] as usize, order.seq_length + 1);
        let [start, end] = [row, row + 1].map(|row| self.rows.starts[row] as usize);
        let own: u64 = self.rows.documents[start..end].iter().map(|&at| self.part.len_of(at)).sum();
        // As upstream, the next row's first token follows where there is room.
        let len = (own + 1).min(room as u64) as usize;
        let documents = self.rows.documents[start..=end].iter().map(|&at| self.part.document(at));
        let mut stretch = self.part.corpus.read_across(documents, 0, len, order.vocab_size)?;
        stretch.ids.resize(room, PADDING);
        stretch.counted.resize(room, false);
        Ok(stretch.into())
    }
}

/// Documents, grouped into the samples before their shuffle. A last row is begun and not served.
#[derive(Default)]
struct Rows {
    documents: Vec<u32>,
    /// Where each row starts in `documents`.
    starts: Vec<u32>,
    /// Tokens in the last row.
    filled: u64,
}

impl Rows {
    /// Adds a document of `len` tokens to the last row, or to a new one if that passes `room`.
    fn push(&mut self, document: u32, len: u64, room: u64) -> Result<()> {
        let entries = self.documents.len() + 2 * self.starts.len();
        if entries as u64 >= MAX_ORDER_ENTRIES {
            return Err(over_the_limit("the samples hold too many documents".to_owned()));
        }
        let reserved = self.documents.try_reserve(1).and_then(|()| self.starts.try_reserve(1));
        reserved.map_err(|_| out_of_memory(entries))?;
        if self.starts.is_empty() || self.filled + len > room {
            self.starts.push(self.documents.len() as u32);
            self.filled = 0;
        }
        self.documents.push(document);
        self.filled += len;
        Ok(())
    }
}

/// Which documents can be used, given `room` tokens of which one of the first `examined` must count.
fn survey(part: &Part, room: u64, examined: u64, chop: bool) -> Result<(Vec<bool>, Misfits)> {
    let Part { corpus, documents } = part;
    let mut misfits = Misfits::default();
    let is_usable = |document| {
        let is_long = corpus.document_len(document) > room;
        let usable = (chop || !is_long) && corpus.counts_any(document, examined)?;
        misfits.chopped += usize::from(usable && is_long);
        misfits.left_out += usize::from(!usable);
        Ok(usable)
    };
    let usable: Vec<_> = documents.clone().map(is_usable).collect::<Result<_>>()?;
    if misfits.left_out == usable.len() {
        let advice = if chop { "" } else { ", or set allow_chopped" };
        return Err(Error::Invalid(format!(
            "none of the {} documents has anything to train on within {room} tokens; \
             raise seq_length{advice}",
            usable.len()
        )));
    }
    Ok((usable, misfits))
}

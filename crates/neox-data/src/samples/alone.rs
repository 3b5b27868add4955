//! A corpus's examples one by one, and whether they fit a sample.

use std::ops::Range;

use crate::{Corpus, Error, Result, Sample};

impl Corpus {
    /// The least `seq_length` at which each of `documents` is whole. A last token is only a target.
    pub fn whole_length(&self, documents: Range<usize>) -> usize {
        let longest = documents.map(|document| self.longest_side(document)).max();
        longest.unwrap_or(0).saturating_sub(1) as usize
    }

    /// Gives an error unless each of `documents` is whole at `seq_length`.
    pub fn check_fit(&self, documents: Range<usize>, seq_length: usize) -> Result<()> {
        let overlong = documents.clone().filter(|&at| self.whole_length(at..at + 1) > seq_length);
        let Some(first) = overlong.clone().map(|at| self.stored_at(at)).min() else {
            return Ok(());
        };
        let (count, first, needed) = (overlong.count(), first + 1, self.whole_length(documents));
        let cause = match count {
            1 => format!("example {first} is longer than {seq_length} tokens, and needs {needed}"),
            _ => format!(
                "{count} examples are longer than {seq_length} tokens, the first being example \
                 {first}, and the longest needs {needed}"
            ),
        };
        Err(Error::file(self.name(), cause))
    }

    /// Each of `documents` alone, cut to `seq_length` targets if it has more. The shortest come
    /// first, so that neighbours make a batch with little padding.
    pub fn examples(
        &self,
        documents: Range<usize>,
        seq_length: usize,
        vocab_size: usize,
    ) -> impl ExactSizeIterator<Item = Result<Sample>> {
        let mut documents: Vec<_> = documents.collect();
        documents.sort_by_key(|&document| self.document_len(document));
        documents.into_iter().map(move |document| {
            Ok(self.read_across([document], 0, seq_length + 1, vocab_size)?.into())
        })
    }

    /// The same for each of its [sides](Self::sides): a chosen answer, and then its rejected one.
    pub fn preferences(
        &self,
        documents: Range<usize>,
        seq_length: usize,
        vocab_size: usize,
    ) -> impl ExactSizeIterator<Item = Result<Vec<Sample>>> {
        let mut documents: Vec<_> = documents.collect();
        documents.sort_by_key(|&document| self.longest_side(document));
        documents.into_iter().map(move |document| {
            let read = |side: &Self| side.read_across([document], 0, seq_length + 1, vocab_size);
            self.sides().map(|side| Ok(read(side)?.into())).collect()
        })
    }
}

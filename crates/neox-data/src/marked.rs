//! A sample as people read it.

use std::ops::Range;

use crate::{Result, Sample, Tokenizer};

/// Brackets that texts seldom have.
const MARKS: [&str; 2] = ["⟦", "⟧"];

impl Sample {
    /// The text of each of its examples, with the parts that the loss counts between `⟦` and `⟧`.
    pub fn marked(&self, tokenizer: &Tokenizer) -> Result<Vec<String>> {
        let starts = (0..self.tokens.len()).filter(|&at| self.positions[at] == 0);
        let bounds: Vec<_> = starts.chain([self.tokens.len()]).collect();
        bounds.windows(2).map(|pair| self.marked_example(pair[0]..pair[1], tokenizer)).collect()
    }

    fn marked_example(
        &self,
        Range { start, end }: Range<usize>,
        tokenizer: &Tokenizer,
    ) -> Result<String> {
        let counts = |at: usize| at > start && at < end && self.counted[at - 1];
        let changes = |at: usize| counts(at) != counts(at - 1);
        let (mut text, mut shown) = (String::new(), 0);
        for at in (start + 1..=end).filter(|&at| changes(at) || at == end) {
            // From the start each time, since a decoder treats its first token apart.
            let so_far = tokenizer.decode(&self.tokens[start..at])?;
            // A token may end inside a character.
            let so_far = if at < end { so_far.trim_end_matches('\u{fffd}') } else { &so_far };
            text += so_far.get(shown..).unwrap_or_default();
            shown = so_far.len();
            if changes(at) {
                text += MARKS[usize::from(!counts(at))];
            }
        }
        Ok(text)
    }
}

//! From an example's prompt and text to its tokens.

use std::ops::Range;

use super::{Encoder, Tokenizer, cannot};
use crate::Result;
use crate::sample::Stretch;

impl Encoder<'_> {
    /// The tokens of `text`, after any `prompt`, which does not count. If `ends`, they close with one end token; if not, with whatever the
    /// tokenizer itself puts after a text. If it has a start token, they open with one.
    ///
    /// A prompt keeps the ids that it has alone, since those are what generation is given.
    pub(crate) fn encode_example(
        &mut self,
        prompt: Option<&str>,
        text: &str,
        ends: bool,
    ) -> Result<Stretch> {
        let (tokenizer, frame) = (self.tokenizer, self.tokenizer.frame());
        let mut tokens = Stretch::default();
        if let Some(prompt) = prompt {
            tokens.ids = self.encode(prompt)?;
            tokens.counted.resize(tokens.ids.len(), false);
        }
        // Joined where it can be, since those are the ids that transformers gives the whole.
        let joined = self.encode(&[prompt.unwrap_or_default(), text].concat())?;
        if joined.starts_with(&tokens.ids) {
            tokens.ids = joined;
        } else {
            tokens.ids.extend(tokenizer.encode_continuation(text)?);
        }
        tokens.counted.resize(tokens.ids.len(), true);
        if tokens.ids.is_empty() {
            return Ok(tokens);
        }

        if !ends {
            tokens.ids.extend(&frame.after);
        } else if let Some(end) = written_end(&tokens, tokenizer) {
            tokens.ids.truncate(end + 1);
        } else {
            tokens.ids.push(tokenizer.eod());
        }
        tokens.counted.resize(tokens.ids.len(), true);
        let lacking = tokenizer.lacking_start(&tokens.ids);
        tokens.ids.splice(..0, lacking.iter().copied());
        tokens.counted.splice(..0, lacking.iter().map(|_| false));
        tokens.counted[..frame.before.len()].fill(prompt.is_none());
        Ok(tokens)
    }
}

/// Where the counted text ends itself: at an end token with only whitespace, or others, after it.
fn written_end(tokens: &Stretch, tokenizer: &Tokenizer) -> Option<usize> {
    let is_end = |at: &usize| tokenizer.is_end_mark(tokens.ids[*at]);
    let is_blank = |at: &usize| {
        tokenizer.decode(&tokens.ids[*at..=*at]).is_ok_and(|text| text.trim().is_empty())
    };
    let backwards = (0..tokens.ids.len()).rev();
    backwards
        .take_while(|at| tokens.counted[*at] && (is_end(at) || is_blank(at)))
        .filter(is_end)
        .last()
}

impl Tokenizer {
    /// The tokens of `text`, with none put around it. One counts if it has a byte of any of `spans`,
    /// which are in order.
    pub(crate) fn encode_spans(&self, text: &str, spans: &[Range<usize>]) -> Result<Stretch> {
        let (ids, places) = match &self.trained {
            Some(trained) => {
                let encoding = trained.pipeline.encode(text, false);
                let encoding = encoding.map_err(cannot("tokenise the text"))?;
                (encoding.get_ids().to_vec(), encoding.get_offsets().to_vec())
            }
            None => (self.encode_bare(text)?, (0..text.len()).map(|at| (at, at + 1)).collect()),
        };
        let counts = |(start, end): (usize, usize)| {
            let next = spans.get(spans.partition_point(|span| span.end <= start));
            next.is_some_and(|span| span.start < end)
        };
        Ok(Stretch { ids, counted: places.into_iter().map(counts).collect() })
    }

    /// Whether `id` is an end token that stands for no text. A model may also stop at a full stop.
    pub(super) fn is_end_mark(&self, id: u32) -> bool {
        let is_special = || matches!(&self.trained, Some(trained) if trained.is_special(id));
        id == self.eod() || self.end_tokens().contains(&id) && is_special()
    }
}

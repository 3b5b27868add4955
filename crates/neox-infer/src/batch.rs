//! Many texts in one pass of the model. Those that end leave the batch, and waiting ones join it.

use std::collections::VecDeque;
use std::iter::{Fuse, from_fn};
use std::time::Instant;

use burn::tensor::Tensor;
use lowbit_kernels::among_workers;
use neox_model::{Decoder, GptNeox, TextId};
use rayon::prelude::*;

use crate::text::{Rules, Text};
use crate::{Completion, Error, Prompt, Result};

/// The most texts in a batch whose size is not given. More add little speed on a CPU.
const TEXTS: usize = 64;
/// Such a batch also ends before its keys, values and kept logits could pass this.
const BYTES: usize = 1 << 30;
/// A pass reads further prompts only up to this many tokens, which bounds its activations.
const PROMPT_TOKENS: usize = 1024;

/// News of the first text that has not ended. Later ones wait their turn, however far they are.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// It continues this prompt.
    Began(String),
    /// It has these further characters.
    Grew(String),
    /// It is complete.
    Ended(Completion),
}

/// A text that has joined the batch, and has not been handed out yet.
struct Entry<'a> {
    text: Text<'a>,
    /// Until it ends or fails.
    id: Option<TextId>,
    failure: Option<Error>,
    start: Instant,
    cache_bytes: usize,
    logit_bytes: usize,
    /// The bytes of its text that have been given out, once its prompt has.
    shown: Option<usize>,
}

/// The [`Progress`] of a list of prompts, in their order. An error takes the place of a text's end.
pub struct Batch<'a, Prompts> {
    model: &'a GptNeox,
    rules: &'a Rules<'a>,
    prompts: Fuse<Prompts>,
    /// How many texts the generator has begun.
    begun: &'a mut u64,
    decoder: Decoder,
    entries: VecDeque<Entry<'a>>,
    /// The next text, for which there has been no room.
    waiting: Option<Result<Text<'a>>>,
}

impl<'a, Prompts: Iterator<Item: Into<Prompt>>> Batch<'a, Prompts> {
    pub(crate) fn new(
        model: &'a GptNeox,
        rules: &'a Rules<'a>,
        prompts: Prompts,
        begun: &'a mut u64,
    ) -> Self {
        let (prompts, decoder) = (prompts.fuse(), model.decoder());
        Self { model, rules, prompts, begun, decoder, entries: VecDeque::new(), waiting: None }
    }

    /// Only the finished texts.
    pub fn completions(mut self) -> impl Iterator<Item = Result<Completion>> {
        from_fn(move || {
            self.find_map(|progress| match progress {
                Ok(Progress::Began(_) | Progress::Grew(_)) => None,
                Ok(Progress::Ended(completion)) => Some(Ok(completion)),
                Err(error) => Some(Err(error)),
            })
        })
    }

    fn next_text(&mut self) -> Option<Result<Text<'a>>> {
        self.waiting.take().or_else(|| {
            let text = Text::new(self.prompts.next()?.into(), *self.begun, self.rules);
            *self.begun += u64::from(text.is_ok());
            Some(text)
        })
    }

    /// Lets texts join while there is room. An empty batch has room for any one.
    fn admit(&mut self) {
        let decoding = &self.rules.decoding;
        let (most_texts, most_bytes) = match decoding.batch_size {
            _ if decoding.recompute => (1, 0),
            Some(texts) => (texts, usize::MAX),
            None => (TEXTS, BYTES),
        };
        let row_bytes = usize::from(decoding.return_logits) * size_of::<f32>() * self.model.vocab();
        let (mut texts, mut bytes, mut unread) = (0, 0usize, 0);
        for Entry { text, id, cache_bytes, logit_bytes, .. } in &self.entries {
            bytes = bytes.saturating_add(*logit_bytes);
            if let Some(id) = *id {
                (texts, bytes) = (texts + 1, bytes.saturating_add(*cache_bytes));
                unread += if self.decoder.positions(id) == 0 { text.tokens().len() } else { 0 };
            }
        }
        while texts < most_texts.max(1) {
            let text = match self.next_text() {
                Some(Ok(text)) => text,
                other => return self.waiting = other,
            };
            let (prompt, positions) = (text.tokens().len(), text.tokens().len() + text.room());
            let (cache_bytes, logit_bytes) =
                (self.decoder.cache_bytes(positions), row_bytes.saturating_mul(text.room()));
            bytes = bytes.saturating_add(cache_bytes).saturating_add(logit_bytes);
            let fits = bytes <= most_bytes && (unread == 0 || unread + prompt <= PROMPT_TOKENS);
            if !fits && !self.entries.is_empty() {
                return self.waiting = Some(Ok(text));
            }
            (texts, unread) = (texts + 1, unread + prompt);
            let id = (!text.has_ended()).then(|| self.decoder.begin(positions));
            let (failure, start, shown) = (None, Instant::now(), None);
            let entry = Entry { text, id, failure, start, cache_bytes, logit_bytes, shown };
            self.entries.push_back(entry);
        }
    }

    /// Gives every text in the batch its next token.
    fn step(&mut self) {
        let (model, decoder, recompute) =
            (self.model, &mut self.decoder, self.rules.decoding.recompute);
        let device = decoder.device();
        let mut running: Vec<_> = self.entries.iter_mut().filter(|it| it.id.is_some()).collect();
        let step = || match next_logits(model, decoder, &running, recompute).try_into_vec_as() {
            Ok(mut logits) => {
                let rows = running.par_iter_mut().zip(logits.par_chunks_mut(model.vocab()));
                rows.for_each(|(entry, row)| {
                    entry.failure = entry.text.advance(row, entry.start).err();
                });
            }
            Err(error) => {
                let failure = || Some(Error::Device(error.to_string()));
                running.iter_mut().for_each(|entry| entry.failure = failure());
            }
        };
        among_workers(&device, step);
        for Entry { text, id, failure, .. } in running {
            if let Some(id) = id.take_if(|_| text.has_ended() || failure.is_some()) {
                decoder.end(id);
            }
        }
    }

    /// What there is to tell of the first text.
    fn news(&mut self) -> Option<Result<Progress>> {
        let Entry { text, id, shown, .. } = self.entries.front_mut()?;
        let Some(shown) = shown else {
            *shown = Some(0);
            return Some(Ok(Progress::Began(text.prompt().to_owned())));
        };
        let new = &text.settled()[*shown..];
        if !new.is_empty() {
            *shown += new.len();
            return Some(Ok(Progress::Grew(new.to_owned())));
        }
        if id.is_some() {
            return None;
        }
        let Entry { text, failure, .. } = self.entries.pop_front()?;
        Some(failure.map_or_else(|| Ok(Progress::Ended(text.into_completion())), Err))
    }
}

/// A row for each of the `running` texts.
fn next_logits(
    model: &GptNeox,
    decoder: &mut Decoder,
    running: &[&mut Entry],
    recompute: bool,
) -> Tensor<2> {
    if recompute {
        let rows = running.iter().map(|entry| model.next_token_logits(entry.text.tokens()));
        return Tensor::stack(rows.collect(), 0);
    }
    let unread: Vec<_> = (running.iter())
        .filter_map(|it| it.id.map(|id| (id, &it.text.tokens()[decoder.positions(id)..])))
        .collect();
    decoder.feed(&unread)
}

impl<Prompts: Iterator<Item: Into<Prompt>>> Iterator for Batch<'_, Prompts> {
    type Item = Result<Progress>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(news) = self.news() {
                return Some(news);
            }
            let was_empty = self.entries.is_empty();
            self.admit();
            if self.entries.is_empty() {
                // All that is left is a prompt that was refused, or nothing.
                return self.waiting.take()?.err().map(Err);
            }
            // A prompt is shown before the wait for its first token.
            if !was_empty {
                self.step();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;
    use neox_config::{Decoding, Model};
    use neox_data::Tokenizer;
    use neox_model::{GptNeoxConfig, RandomKey};

    use super::*;

    /// Calls `body` with a batch of a model whose cache takes 128 bytes a position, and whose logits
    /// take 2,048 bytes a token.
    fn with_batch<R>(
        decoding: Decoding,
        prompts: Vec<String>,
        body: impl FnOnce(Batch<std::vec::IntoIter<String>>) -> R,
    ) -> R {
        let sizes = Model { layers: 1, hidden: 16, heads: 2, kv_heads: 2, ..Model::default() };
        let shape = Model { intermediate: 8, max_positions: 1 << 24, ..sizes };
        let model = GptNeoxConfig::new(&shape, 512).init(RandomKey::new(0), &Device::flex());
        let limit = decoding.max_length.unwrap_or(shape.max_positions);
        let rules = Rules { tokenizer: &Tokenizer::bytes(), decoding, limit };
        body(Batch::new(&model, &rules, prompts.into_iter(), &mut 0))
    }

    #[test]
    fn texts_join_up_to_the_limits_on_their_number_their_memory_and_their_prompts() {
        let joined = |prompt: usize, max_tokens, batch_size, return_logits| {
            let decoding =
                Decoding { max_tokens, batch_size, return_logits, ..Decoding::default() };
            with_batch(decoding, vec!["a".repeat(prompt); 100], |mut batch| {
                batch.admit();
                batch.entries.len()
            })
        };
        assert_eq!(joined(1, 9, None, false), TEXTS);
        assert_eq!(joined(1, 2_000_000, None, false), 4);
        assert_eq!(joined(1, 2_000_000, Some(70), false), 70);
        assert_eq!(joined(1, 150_000, None, true), 3);
        assert_eq!(joined(1, usize::MAX, None, false), 1);
        assert_eq!(joined(300, 9, None, false), 3);
        assert_eq!(joined(2000, 9, None, false), 1);
    }

    #[test]
    fn a_refused_prompt_keeps_its_place_among_the_texts() {
        let decoding = Decoding { max_length: Some(4), ..Decoding::default() };
        let prompts = ["a", "long", "b"].map(String::from).into();
        let results: Vec<_> = with_batch(decoding, prompts, |batch| batch.completions().collect());
        let [Ok(first), Err(Error::PromptTooLong { tokens: 4, .. }), Ok(last)] = &results[..]
        else {
            panic!("{results:?}");
        };
        assert_eq!([&first.context, &last.context], ["a", "b"]);
    }
}

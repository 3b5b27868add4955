//! Continuing prompts.

use neox_config::Decoding;
use neox_data::Tokenizer;
use neox_model::GptNeox;

use crate::Result;
use crate::batch::Batch;
use crate::text::Rules;

/// Continues prompts. Each text has a random stream of its own, which follows from the seed and from
/// how many texts came before it.
///
/// ```
/// # use neox_infer::{Generator, Result};
/// fn exact_matches(generator: &mut Generator, pairs: &[(&str, &str)]) -> Result<usize> {
///     let texts = generator.generate(pairs.iter().map(|pair| pair.0)).completions();
///     texts.zip(pairs).map(|(text, pair)| Ok(usize::from(text?.text == pair.1))).sum()
/// }
/// ```
#[derive(Debug)]
pub struct Generator<'a> {
    model: &'a GptNeox,
    rules: Rules<'a>,
    texts: u64,
}

impl<'a> Generator<'a> {
    /// `model` must have a row for each of `tokenizer`'s ids. Its other rows are never drawn.
    pub fn new(model: &'a GptNeox, tokenizer: &'a Tokenizer, decoding: Decoding) -> Self {
        let limit = model.config().max_positions.min(decoding.max_length.unwrap_or(usize::MAX));
        Self { model, rules: Rules { tokenizer, decoding, limit }, texts: 0 }
    }

    /// The tokens that the model would start from, if they leave it room. An empty prompt starts
    /// a new document.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        self.rules.encode(prompt)
    }

    /// Continues many `prompts` at a time, as the result is iterated. It takes prompts ahead of
    /// the text that it reports on. A text does not depend on the others in its batch, within the
    /// limits that [`Decoder`](neox_model::Decoder) states.
    pub fn generate<Prompts: IntoIterator<Item: Into<String>>>(
        &mut self,
        prompts: Prompts,
    ) -> Batch<'_, Prompts::IntoIter> {
        Batch::new(self.model, &self.rules, prompts.into_iter(), &mut self.texts)
    }
}

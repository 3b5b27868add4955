//! Continuing prompts.

use neox_config::Decoding;
use neox_data::Tokenizer;
use neox_model::GptNeox;

use crate::batch::Batch;
use crate::text::Rules;
use crate::{Prompt, Result};

/// Continues prompts. Each text has a random stream of its own, which follows from the seed and from
/// how many texts came before it.
///
/// ```
/// # use neox_infer::{Generator, Result};
/// fn texts(generator: &mut Generator, prompts: &[&str]) -> Result<Vec<String>> {
///     let completions = generator.generate(prompts.iter().copied()).completions();
///     completions.map(|completion| Ok(completion?.text)).collect()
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

    /// Gives an error if a prompt of these `ids` leaves no room for a new token.
    pub fn check(&self, ids: &[u32]) -> Result<()> {
        self.rules.fit(ids.to_vec()).map(drop)
    }

    /// The most tokens that a text may have, with its prompt.
    pub fn limit(&self) -> usize {
        self.rules.limit
    }

    /// Continues many `prompts` at a time, as the result is iterated. It takes prompts ahead of
    /// the text that it reports on. A text does not depend on the others in its batch, within the
    /// limits that [`Decoder`](neox_model::Decoder) states.
    pub fn generate<Prompts: IntoIterator<Item: Into<Prompt>>>(
        &mut self,
        prompts: Prompts,
    ) -> Batch<'_, Prompts::IntoIter> {
        Batch::new(self.model, &self.rules, prompts.into_iter(), &mut self.texts)
    }
}

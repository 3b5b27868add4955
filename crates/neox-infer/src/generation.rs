//! Continuing a prompt.

use std::time::Instant;

use neox_config::Decoding;
use neox_data::Tokenizer;
use neox_model::{GptNeox, RandomKey};
use serde::Serialize;

use crate::text_stream::TextStream;
use crate::{Error, Result, draw};

/// A generated text. As JSON, it is a line of GPT-NeoX's `sample_output_file`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Completion {
    /// The prompt.
    pub context: String,
    /// What the model added.
    pub text: String,
    /// The tokens of `text`.
    pub length: usize,
    /// Whether the model gave one of its end tokens. That token is no part of `text`.
    pub finished: bool,
    /// Says so if the text was cut short of the tokens that were asked for.
    pub message: Option<String>,
    /// The time from the prompt to the last token.
    pub duration_seconds: f64,
    /// With `return_logits`, the model's logits for each token of `text`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logits: Option<Vec<Vec<f32>>>,
}

/// Continues prompts, one at a time. Each text has a random stream of its own.
#[derive(Debug)]
pub struct Generator<'a> {
    model: &'a GptNeox,
    tokenizer: &'a Tokenizer,
    decoding: Decoding,
    texts: u64,
}

impl<'a> Generator<'a> {
    /// `model` must have a row for each of `tokenizer`'s ids. Its other rows are never drawn.
    pub fn new(model: &'a GptNeox, tokenizer: &'a Tokenizer, decoding: Decoding) -> Self {
        Self { model, tokenizer, decoding, texts: 0 }
    }

    /// The tokens that the model would start from, if they leave it room. An empty prompt starts
    /// a new document.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode_prompt(prompt)?;
        if tokens.is_empty() {
            tokens.push(self.tokenizer.eod());
        }
        match self.limit() {
            limit if tokens.len() < limit => Ok(tokens),
            limit => Err(Error::PromptTooLong { tokens: tokens.len(), limit }),
        }
    }

    /// Continues `prompt`. `show` gets the text as it grows, in whole characters.
    pub fn complete(&mut self, prompt: &str, mut show: impl FnMut(&str)) -> Result<Completion> {
        let start = Instant::now();
        let Decoding { max_tokens, sampling, seed, recompute, return_logits, .. } = self.decoding;
        let mut tokens = self.encode(prompt)?;
        let key = RandomKey::new(seed.into()).child(self.texts);
        self.texts += 1;

        let mut completion = Completion {
            context: prompt.to_owned(),
            logits: return_logits.then(Vec::new),
            ..Completion::default()
        };
        let mut append = |piece: String| {
            if !piece.is_empty() {
                show(&piece);
                completion.text += &piece;
            }
        };
        let mut stream = TextStream::after(&tokens, self.tokenizer)?;
        let mut decoder = (!recompute).then(|| self.model.decoder());
        while completion.length < max_tokens {
            if tokens.len() == self.limit() {
                let message = format!("stopped at the longest text, {} tokens", tokens.len());
                completion.message = Some(message);
                break;
            }
            let logits = match &mut decoder {
                Some(decoder) => decoder.feed(&tokens[decoder.positions()..]),
                None => self.model.next_token_logits(&tokens),
            };
            let logits: Vec<f32> = logits.try_into_vec_as()?;
            let of_text = &logits[..self.tokenizer.id_limit()];
            let id = draw(of_text, sampling, key.child(completion.length as u64))?;
            if self.tokenizer.end_tokens().contains(&id) {
                completion.finished = true;
                break;
            }
            tokens.push(id);
            append(stream.push(id)?);
            completion.length += 1;
            if let Some(rows) = &mut completion.logits {
                rows.push(logits);
            }
        }
        append(stream.finish()?);
        completion.duration_seconds = start.elapsed().as_secs_f64();
        Ok(completion)
    }

    /// The most tokens that a text may have, with its prompt.
    fn limit(&self) -> usize {
        self.model.config().max_positions.min(self.decoding.max_length.unwrap_or(usize::MAX))
    }
}

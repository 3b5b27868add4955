//! One text, from its prompt to its last token.

use std::collections::HashSet;
use std::time::Instant;

use neox_config::Decoding;
use neox_data::Tokenizer;
use neox_model::RandomKey;
use serde::Serialize;

use crate::expected::Expected;
use crate::sampling::penalize;
use crate::stop::{Scan, scan};
use crate::text_stream::TextStream;
use crate::{Error, Result, draw};

/// What a text continues.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    text: String,
    ids: Option<Vec<u32>>,
    expected: Option<Expected>,
}

impl Prompt {
    /// One that is reported as `text`, and of which the model reads `ids`, as a chat template makes them.
    pub fn encoded(text: String, ids: Vec<u32>) -> Self {
        Self { text, ids: Some(ids), expected: None }
    }

    pub(crate) fn expecting(self, expected: Expected) -> Self {
        Self { expected: Some(expected), ..self }
    }
}

/// A text, as the tokenizer encodes it.
impl<T: Into<String>> From<T> for Prompt {
    fn from(text: T) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

/// A generated text. As JSON, it is a line of GPT-NeoX's `sample_output_file`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Completion {
    /// The prompt.
    pub context: String,
    /// What the model added.
    pub text: String,
    /// The tokens of `text`. A stop string may have taken part of the last.
    pub length: usize,
    /// Whether the model gave one of its end tokens, or a stop string. Neither is part of `text`.
    pub finished: bool,
    /// Says so if the text was cut short of the tokens that were asked for.
    pub message: Option<String>,
    /// The time from reading the prompt to the last token, which is shared with the batch.
    pub duration_seconds: f64,
    /// With `return_logits`, the model's logits for each token of `text`, before any penalty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logits: Option<Vec<Vec<f32>>>,
}

/// What all texts of a generator have in common.
#[derive(Debug)]
pub(crate) struct Rules<'a> {
    pub tokenizer: &'a Tokenizer,
    pub decoding: Decoding,
    /// The most tokens that a text may have, with its prompt.
    pub limit: usize,
}

impl Rules<'_> {
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        self.fit(self.tokenizer.encode_prompt(prompt)?)
    }

    pub fn fit(&self, mut tokens: Vec<u32>) -> Result<Vec<u32>> {
        if tokens.is_empty() {
            tokens.push(self.tokenizer.eod());
        }
        match self.limit {
            limit if tokens.len() < limit => Ok(tokens),
            limit => Err(Error::PromptTooLong { tokens: tokens.len(), limit }),
        }
    }
}

pub(crate) struct Text<'a> {
    rules: &'a Rules<'a>,
    key: RandomKey,
    /// The prompt's, and then its own.
    tokens: Vec<u32>,
    distinct: HashSet<u32>,
    /// The most tokens that it will add.
    most: usize,
    /// Until the text has strayed from it.
    expected: Option<Expected>,
    stream: TextStream<'a>,
    completion: Completion,
    /// The byte of the text at which each of its tokens begins.
    starts: Vec<usize>,
    /// The bytes of the text that no stop string can take.
    clear: usize,
    has_ended: bool,
}

impl<'a> Text<'a> {
    /// `number` chooses its random stream.
    pub fn new(prompt: Prompt, number: u64, rules: &'a Rules<'a>) -> Result<Self> {
        let (Prompt { text, ids, expected }, decoding) = (prompt, &rules.decoding);
        let tokens = ids.map_or_else(|| rules.encode(&text), |ids| rules.fit(ids))?;
        let wanted = expected.as_ref().map_or(decoding.max_tokens, Expected::most_tokens);
        let logits = decoding.return_logits.then(Vec::new);
        Ok(Self {
            rules,
            key: RandomKey::new(decoding.seed.into()).child(number),
            distinct: tokens.iter().copied().collect(),
            most: wanted.min(rules.limit - tokens.len()),
            expected,
            stream: TextStream::after(&tokens, rules.tokenizer)?,
            tokens,
            completion: Completion { context: text, logits, ..Completion::default() },
            starts: Vec::new(),
            clear: 0,
            has_ended: wanted == 0,
        })
    }

    pub fn prompt(&self) -> &str {
        &self.completion.context
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that it may still add.
    pub fn room(&self) -> usize {
        self.most - self.starts.len()
    }

    /// The part of the text that is certain to stay.
    pub fn settled(&self) -> &str {
        &self.completion.text[..self.clear]
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Adds the token that is drawn from the model's `logits`. `start` is when it was begun.
    pub fn advance(&mut self, logits: &mut [f32], start: Instant) -> Result<()> {
        let Rules { tokenizer, decoding, limit } = self.rules;
        if let Some(rows) = &mut self.completion.logits {
            rows.push(logits.to_vec());
        }
        let of_text = &mut logits[..tokenizer.id_limit()];
        penalize(of_text, &self.distinct, decoding.repetition_penalty);
        let id = draw(of_text, decoding.sampling, self.key.child(self.starts.len() as u64))?;
        if tokenizer.end_tokens().contains(&id) {
            self.completion.finished = true;
        } else {
            self.tokens.push(id);
            self.distinct.insert(id);
            self.starts.push(self.completion.text.len());
            let piece = self.stream.push(id)?;
            if self.append(&piece) {
                self.end(start);
                return Ok(());
            }
            let settled = &self.completion.text[..self.clear];
            if let Some(missed) = self.expected.take_if(|it| !it.may_follow(settled)) {
                self.most = self.most.min(self.starts.len() + missed.further_tokens);
            }
        }
        if self.completion.finished || self.room() == 0 {
            let rest = self.stream.finish()?;
            self.append(&rest);
            if !self.completion.finished && self.most < decoding.max_tokens {
                let message = format!("stopped at the longest text, {limit} tokens");
                self.completion.message = Some(message);
            }
            self.end(start);
        }
        Ok(())
    }

    /// Returns whether that has completed a stop string, before which the text is then cut.
    fn append(&mut self, piece: &str) -> bool {
        let Completion { text, finished, .. } = &mut self.completion;
        *text += piece;
        match scan(text, self.clear, &self.rules.decoding.stop_strings) {
            Scan::Clear(bytes) => {
                self.clear = bytes;
                false
            }
            Scan::Stop(place) => {
                text.truncate(place);
                self.starts.retain(|&start| start < place);
                *finished = true;
                true
            }
        }
    }

    fn end(&mut self, start: Instant) {
        let completion = &mut self.completion;
        completion.length = self.starts.len();
        completion.logits.iter_mut().for_each(|rows| rows.truncate(self.starts.len()));
        completion.duration_seconds = start.elapsed().as_secs_f64();
        (self.clear, self.has_ended) = (completion.text.len(), true);
    }

    pub fn into_completion(self) -> Completion {
        self.completion
    }
}

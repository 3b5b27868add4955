//! How many questions a model answers word for word.

use neox_config::Decoding;
use neox_data::{Question, Tokenizer};
use neox_model::GptNeox;

use crate::batch::Batch;
use crate::expected::Expected;
use crate::text::Rules;
use crate::{Completion, Error, Prompt, Result};

/// The normal quantile of a two-sided 95% interval.
const Z: f64 = 1.959_963_984_540_054;

/// Has a model answer questions, greedily and in batches.
///
/// An answer is right if the model ends it, and it equals the expected one once both have lost the
/// whitespace at their ends.
#[derive(Debug)]
pub struct Examiner<'a> {
    model: &'a GptNeox,
    rules: Rules<'a>,
    begun: u64,
}

/// What a model made of one question.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attempt {
    /// As far as it was generated. It is empty if the prompt is longer than the model takes.
    pub text: String,
    /// Whether the model ended it.
    pub finished: bool,
    /// Whether it is the question's answer.
    pub is_right: bool,
}

impl<'a> Examiner<'a> {
    /// An answer ends at one of `tokenizer`'s end tokens, or before `end_of_turn`.
    pub fn new(model: &'a GptNeox, tokenizer: &'a Tokenizer, end_of_turn: &str) -> Self {
        let decoding =
            Decoding { stop_strings: vec![end_of_turn.to_owned()], ..Decoding::default() };
        // The end token is never read, so it needs no position, just as in the loss.
        let limit = model.config().max_positions + 1;
        Self { model, rules: Rules { tokenizer, decoding, limit }, begun: 0 }
    }

    /// An attempt for each of `questions`, in their order; one without an answer expects an empty
    /// text. An attempt that can no longer match stops after so many `further_tokens`.
    pub fn attempts(
        &mut self,
        questions: &[Question],
        further_tokens: usize,
    ) -> impl Iterator<Item = Result<Attempt>> {
        let expected = move |question: &Question| {
            Expected::new(question.answer.as_deref().unwrap_or_default(), further_tokens)
        };
        let prompts = (questions.iter())
            .map(move |it| Prompt::encoded(String::new(), it.ids.clone()).expecting(expected(it)));
        let texts = Batch::new(self.model, &self.rules, prompts, &mut self.begun).completions();
        texts.zip(questions).map(move |(completion, question)| match completion {
            Ok(Completion { text, finished, .. }) => {
                Ok(Attempt { is_right: finished && expected(question).is(&text), text, finished })
            }
            Err(Error::PromptTooLong { .. }) => Ok(Attempt::default()),
            Err(error) => Err(error),
        })
    }
}

/// A count of attempts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Those that were right.
    pub right: u64,
    /// All of them.
    pub examples: u64,
}

impl Tally {
    /// From 0 to 1.
    pub fn share(&self) -> f64 {
        self.right as f64 / self.examples as f64
    }

    /// Wilson's 95% confidence interval of the share. Unlike the normal one, it has a width when all
    /// answers are right.
    pub fn interval(&self) -> [f64; 2] {
        let (share, examples) = (self.share(), self.examples as f64);
        let spread = Z * (examples * share * (1.0 - share) + Z * Z / 4.0).sqrt();
        let [low, high] =
            [-spread, spread].map(|it| (self.right as f64 + Z * Z / 2.0 + it) / (examples + Z * Z));
        [low.clamp(0.0, share), high.clamp(share, 1.0)]
    }
}

//! `neox8 eval --exact-match`.

use std::path::PathBuf;

use clap::Args;
use indicatif::ProgressBar;
use neox_data::{Inputs, PromptForm, Prompter, Question, Tokenizer};
use neox_infer::{Attempt, Examiner, Tally};
use neox_model::GptNeox;
use serde_json::json;

use crate::config_args::typed_path;
use crate::output::Failure;
use crate::results_file::{ResultsFile, keep_apart};

/// A wrong answer that is written out goes on for so many tokens after its mistake.
const FURTHER_TOKENS: usize = 64;

#[derive(Args)]
pub struct ExactMatchArgs {
    /// Also generate each example's answer, greedily, and count those that equal the expected one
    /// but for whitespace at the ends.
    #[arg(long, conflicts_with = "labels")]
    exact_match: bool,
    /// Write each wrong answer as a line of JSON, with its prompt and the expected one.
    #[arg(long, value_name = "FILE", requires = "exact_match", value_parser = typed_path())]
    wrong_answers: Option<PathBuf>,
}

/// Questions that all have an answer.
pub struct Exam {
    questions: Vec<Question>,
    end_of_turn: String,
    wrong_answers: Option<PathBuf>,
}

impl ExactMatchArgs {
    /// The exam of the `most` first examples of `inputs`, which are at `paths`, if one is asked for.
    pub fn exam(
        self,
        (inputs, paths): (&Inputs, &[PathBuf]),
        (form, tokenizer): (&PromptForm, &Tokenizer),
        most: usize,
    ) -> Result<Option<Exam>, Failure> {
        let Self { exact_match: true, wrong_answers } = self else { return Ok(None) };
        if let Some(file) = &wrong_answers {
            paths.iter().try_for_each(|data| keep_apart(file, data, "--wrong-answers"))?;
        }
        let refuse = |problem: &str| Failure::BadInput(format!("--exact-match: {problem}"));
        if inputs.has_preferences() {
            return Err(refuse(
                "a preference has two answers; take one with --fields prompt,chosen",
            ));
        }
        let questions = inputs.questions(tokenizer, most)?.ok_or_else(|| {
            refuse(
                "plain text has no answers, and a .bin/.idx pair no records; give a file of prompts \
                 with their completions, or of conversations",
            )
        })?;
        if questions.is_empty() {
            return Err(refuse(
                "no record has an answer, as a whole text has none; name a prompt and its answer \
                 with --fields PROMPT,ANSWER",
            ));
        }
        let end_of_turn = Prompter::new(tokenizer, form).end_of_turn()?.to_owned();
        Ok(Some(Exam { questions, end_of_turn, wrong_answers }))
    }
}

impl Exam {
    /// `bar` makes a progress bar of a given length.
    pub fn give(
        self,
        model: &GptNeox,
        tokenizer: &Tokenizer,
        bar: impl FnOnce(usize) -> ProgressBar,
    ) -> Result<Tally, Failure> {
        let Self { questions, end_of_turn, wrong_answers } = self;
        let create = |path| ResultsFile::create(path, "the wrong answers");
        let mut file = wrong_answers.map(create).transpose()?;
        let (mut examiner, mut tally) =
            (Examiner::new(model, tokenizer, &end_of_turn), Tally::default());
        let attempts =
            examiner.attempts(&questions, if file.is_some() { FURTHER_TOKENS } else { 0 });
        for (question, attempt) in bar(questions.len()).wrap_iter(questions.iter()).zip(attempts) {
            let Attempt { text, finished, is_right } = attempt?;
            tally.examples += 1;
            tally.right += u64::from(is_right);
            if let Some(file) = file.as_mut().filter(|_| !is_right) {
                file.append(&json!({
                    "example": tally.examples,
                    "prompt": question.prompt,
                    "expected": question.answer,
                    "got": text,
                    "finished": finished,
                }))?;
            }
        }
        Ok(tally)
    }
}

pub fn as_json(tally: Tally) -> [(&'static str, serde_json::Value); 4] {
    [
        ("exact_match", json!(tally.share())),
        ("exact_match_interval", json!(tally.interval())),
        ("right", json!(tally.right)),
        ("examples", json!(tally.examples)),
    ]
}

pub fn as_text(tally: Tally) -> String {
    let Tally { right, examples } = tally;
    let [low, high] = tally.interval();
    let [share, low, high] = [tally.share(), low, high].map(|it| format!("{:.1}%", 100.0 * it));
    format!("exact match    {share}, {right} of {examples} (95% interval: {low} to {high})")
}

//! The file of `--prompts`.

use std::path::Path;

use neox_data::{Fields, Inputs, Names, Prompter, Question, Tokenizer, read_text};
use neox_infer::split_prompts;

use crate::output::Failure;

pub struct PromptsFile {
    /// At least one.
    pub questions: Vec<Question>,
    /// Whether they come from records, and not from lines of text.
    pub has_records: bool,
}

impl PromptsFile {
    pub fn read(
        path: &Path,
        prompt_end: &str,
        fields: &Fields,
        tokenizer: &Tokenizer,
    ) -> Result<Self, Failure> {
        let refuse = |problem: &str| Failure::BadInput(format!("{}: {problem}", path.display()));
        let is_named =
            |ends: [&str; 2]| path.extension().is_some_and(|end| ends.iter().any(|it| end == *it));
        if is_named(["bin", "idx"]) || !path.exists() && path.with_added_extension("idx").exists() {
            return Err(refuse(
                "a .bin/.idx pair has tokens, and no prompts; give the file that it was made from",
            ));
        }
        // As data, a text file whose prompts are JSON would be refused.
        let records = match is_named(["txt", "md"]) {
            true => None,
            false => Inputs::list(&[path.to_owned()], fields)?.questions(tokenizer, usize::MAX)?,
        };
        let has_records = records.is_some();
        let questions = match records {
            Some(questions) => questions,
            None if fields.names != Names::Usual => {
                return Err(refuse("plain text has no --fields"));
            }
            None => {
                let prompter = Prompter::new(tokenizer, &fields.form);
                let ask = |prompt: String| {
                    Ok(Question { ids: prompter.prompt(&prompt)?, prompt, answer: None })
                };
                let prompts = split_prompts(&read_text(path)?, prompt_end).into_iter();
                prompts.map(ask).collect::<neox_data::Result<_>>()?
            }
        };
        if questions.is_empty() {
            Err(refuse("there is no prompt in it"))
        } else {
            Ok(Self { questions, has_records })
        }
    }
}

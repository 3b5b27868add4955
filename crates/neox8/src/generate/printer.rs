//! Where generated texts go.

use std::io::{self, IsTerminal};

use neox_infer::{Completion, Progress};

use crate::output::{Failure, note, partial_result};
use crate::results_file::ResultsFile;

pub struct Printer {
    pub file: Option<ResultsFile>,
    /// Whether a terminal gets each prompt before its text. A pipe never does.
    pub echoes: bool,
    /// Whether a text is meant to end by itself, so that one which is cut short gets a note.
    pub answers: bool,
    /// What to add to a message about the longest text.
    pub why: &'static str,
}

impl Printer {
    /// Streams all texts of `batch`, and returns the last.
    pub fn print(
        &mut self,
        batch: impl Iterator<Item = neox_infer::Result<Progress>>,
    ) -> Result<String, Failure> {
        // A pipe gets exactly the generated text, and a terminal no control character that it obeys.
        let terminal = io::stdout().is_terminal();
        let obeyed = |c: char| terminal && c.is_control() && !matches!(c, '\n' | '\t');
        let show = |text: &str| partial_result(text.replace(obeyed, "\u{fffd}"));
        let mut last = String::new();
        for progress in batch {
            match progress? {
                Progress::Began(prompt) if terminal && self.echoes => show(&prompt),
                Progress::Began(_) => {}
                Progress::Grew(text) => show(&text),
                Progress::Ended(completion) => {
                    show("\n");
                    self.remark(&completion).into_iter().for_each(note);
                    self.file.as_mut().map(|file| file.append(&completion)).transpose()?;
                    last = completion.text;
                }
            }
        }
        Ok(last)
    }

    fn remark(&self, Completion { message, finished, length, .. }: &Completion) -> Option<String> {
        match message {
            Some(message) => Some(format!("{message}{}", self.why)),
            None => (self.answers && !finished)
                .then(|| format!("the answer was cut short by --max-tokens {length}")),
        }
    }
}

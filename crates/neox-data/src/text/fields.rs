//! Which fields of a record make its document.

use std::str::FromStr;

use crate::Error;

const TEXT: &str = "text";
const PROMPT: &str = "prompt";
const COMPLETION: &str = "completion";
/// Most names that a message lists.
const NAMES_SHOWN: usize = 20;

/// The fields of JSON Lines, or the columns of Parquet, that make a document. Plain text has none,
/// and is read whatever this says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fields {
    /// `prompt` and `completion` in a file whose first record has both, and else `text`.
    #[default]
    Usual,
    /// One field, all of which is trained on.
    Text(String),
    /// Two fields that are joined, of which only the second is trained on.
    Prompted {
        /// The field that is only read.
        prompt: String,
        /// The field that is predicted.
        completion: String,
    },
}

impl Fields {
    /// The one or two names to read from a file whose first record has those `present`.
    pub(super) fn select(&self, present: &[String]) -> Vec<String> {
        let has = |name| present.iter().any(|other| other == name);
        match self {
            Self::Usual if has(PROMPT) && has(COMPLETION) => vec![PROMPT.into(), COMPLETION.into()],
            Self::Usual => vec![TEXT.into()],
            Self::Text(name) => vec![name.clone()],
            Self::Prompted { prompt, completion } => vec![prompt.clone(), completion.clone()],
        }
    }
}

/// Reads `NAME`, or `PROMPT,COMPLETION`.
impl FromStr for Fields {
    type Err = Error;

    fn from_str(names: &str) -> Result<Self, Error> {
        match names.split(',').map(str::trim).collect::<Vec<_>>()[..] {
            [name] if !name.is_empty() => Ok(Self::Text(name.into())),
            [prompt, completion] if prompt != completion && ![prompt, completion].contains(&"") => {
                Ok(Self::Prompted { prompt: prompt.into(), completion: completion.into() })
            }
            _ => Err(Error::Invalid(format!(
                "{names:?} is neither one field's name, nor a prompt's and a completion's with a \
                 comma between them"
            ))),
        }
    }
}

/// The message for a record that lacks the field `name`.
pub(super) fn lacking<'a>(name: &str, present: impl Iterator<Item = &'a String>) -> String {
    format!(
        "there is no field {name:?}, only {:?}; choose with --fields NAME or \
         --fields PROMPT,COMPLETION",
        present.take(NAMES_SHOWN).collect::<Vec<_>>()
    )
}

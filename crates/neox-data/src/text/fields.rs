//! Which fields of a record make its document, and in what form.

use std::fmt;
use std::str::FromStr;

use crate::{Error, PromptForm};

/// All that says how the records of JSON, Parquet or a table become documents. Plain text has no
/// fields, and is read whatever this says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fields {
    /// The value of `--fields`.
    pub names: Names,
    /// How prompts are built and put to the model.
    pub form: PromptForm,
    /// Set to read preferences, as their prompt and this one of their two answers. A record is left
    /// out of both sides if either answer is empty, so the sides' documents line up.
    pub side: Option<Side>,
    /// Whether a file may have prompts alone.
    pub answers_are_optional: bool,
}

/// The fields that make a document.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Names {
    /// Each record's shape is told by its fields.
    #[default]
    Usual,
    /// One field, which holds a text or a conversation. Beside a prompt template, it is the
    /// completion.
    Text(String),
    /// Two fields, of which only the second is trained on.
    Prompted {
        /// The field that is only read. One part of a prompt, such as `instruction`, brings the
        /// others, such as `input`. `A+B` is exactly those two on lines of their own, and `A+` is
        /// the one alone.
        prompt: String,
        /// The field that is predicted.
        completion: String,
    },
}

/// One of the two answers of a preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The better.
    Chosen,
    /// The worse.
    Rejected,
}

impl From<Names> for Fields {
    fn from(names: Names) -> Self {
        Self { names, ..Self::default() }
    }
}

/// Reads `NAME`, or `PROMPT,COMPLETION`.
impl FromStr for Names {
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

/// As [`Names`], with nothing else set.
impl FromStr for Fields {
    type Err = Error;

    fn from_str(names: &str) -> Result<Self, Error> {
        names.parse::<Names>().map(Self::from)
    }
}

/// As `--fields` takes them. The usual ones are empty.
impl fmt::Display for Names {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Usual => Ok(()),
            Self::Text(name) => formatter.write_str(name),
            Self::Prompted { prompt, completion } => write!(formatter, "{prompt},{completion}"),
        }
    }
}

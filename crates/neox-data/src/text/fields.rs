//! Which fields of a record make its document.

use std::str::FromStr;

use crate::Error;

/// The fields of JSON Lines, or the columns of Parquet, that make a document. Plain text has none,
/// and is read whatever this says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fields {
    /// `prompt` and `completion` in a record that has them, and else `text`.
    #[default]
    Usual,
    /// One field, all of which is trained on.
    Text(String),
    /// Two fields that are joined, of which only the second is trained on.
    Prompted {
        /// The field that is only read. One part of a prompt, such as `instruction`, brings the
        /// others, such as `input`. `A+B` is exactly those two on lines of their own, and `A+` is
        /// the one alone.
        prompt: String,
        /// The field that is predicted.
        completion: String,
    },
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

//! From the fields of a record to its example.

use serde_json::Value;

use super::Fields;
use super::json::{self, Object};

const TEXT: &str = "text";
const PROMPT: &str = "prompt";
const COMPLETION: &str = "completion";
/// The fields over which instruction sets spread one prompt, in the order that they are read in.
const PROMPT_PARTS: [&str; 10] = [
    "system",
    "system_prompt",
    "history",
    "instruction",
    "context",
    "passage",
    "question",
    "input",
    "choices",
    "options",
];
/// Where a record of a joined data set has its text, if the usual fields are null.
#[rustfmt::skip]
const OTHER_TEXTS: [&str; 16] = [
    "content", "contents", "raw_content", "body", "document", "article", "story", "passage",
    "sentence", "code", "output", "response", "answer", "target", "messages", "conversations",
];
/// Most names that a message lists.
const NAMES_SHOWN: usize = 20;

/// What one record says, before it is tokenised.
pub(crate) struct Example {
    /// Only read, so that labels must say where it ends. The text follows with nothing between.
    pub prompt: Option<String>,
    /// What the loss counts. An example without any is left out before it is tokenised, since some
    /// tokenizers start even an empty text with a token.
    pub text: String,
}

/// What [`Fields`] means in one file.
#[derive(Clone, Debug, Default)]
pub(crate) enum Selection {
    /// Each record is a prompt and a completion, or else a text.
    #[default]
    Usual,
    Text(String),
    Prompted {
        /// Joined by line ends, less those that are empty.
        prompt: Vec<String>,
        completion: String,
        /// Those of both that the user named, which must be there.
        named: Vec<String>,
    },
}

impl Fields {
    /// The names that may be looked for in a record.
    pub(crate) fn wanted(&self) -> Vec<&str> {
        match self {
            Self::Usual => vec!["text", "prompt", "completion"],
            Self::Text(name) => vec![name],
            Self::Prompted { prompt, completion } => {
                let parts = prompt.split('+').filter(|part| !part.is_empty());
                let others = PROMPT_PARTS;
                parts.chain([prompt.as_str(), completion]).chain(others).collect()
            }
        }
    }
}

impl Selection {
    /// Checks `fields` against the names `present` in a file's first record, so that a misspelt
    /// name is not a file of empty documents.
    pub(super) fn new(fields: &Fields, present: &[String]) -> Result<Self, String> {
        let selection = match fields {
            Fields::Usual => Self::Usual,
            Fields::Text(name) => Self::Text(name.clone()),
            Fields::Prompted { prompt, completion } => Self::prompted(prompt, completion, present),
        };
        let missing = selection.needed(present).into_iter().find(|name| !has(present, name));
        match missing {
            Some(name) => Err(lacking(name, present.iter())),
            None => Ok(selection),
        }
    }

    fn prompted(prompt: &str, completion: &str, present: &[String]) -> Self {
        let mut named: Vec<String> = if has(present, prompt) {
            vec![prompt.to_owned()]
        } else {
            prompt.strip_suffix('+').unwrap_or(prompt).split('+').map(Into::into).collect()
        };
        let parts = if PROMPT_PARTS.iter().any(|part| part.eq_ignore_ascii_case(prompt)) {
            let spelt = |part: &str| {
                let mut names = [prompt].into_iter().chain(present.iter().map(String::as_str));
                names.find(|name| name.eq_ignore_ascii_case(part)).unwrap_or(part).to_owned()
            };
            PROMPT_PARTS.into_iter().map(spelt).filter(|part| part != completion).collect()
        } else {
            named.clone()
        };
        named.push(completion.to_owned());
        Self::Prompted { prompt: parts, completion: completion.to_owned(), named }
    }

    /// The names that a file must have, whose first record has those `present`. The last is
    /// trained on.
    pub(crate) fn needed(&self, present: &[String]) -> Vec<&str> {
        let [text, prompt, completion] = [TEXT, PROMPT, COMPLETION].map(|name| has(present, name));
        let is_prompted = if text { prompt && completion } else { prompt || completion };
        match self {
            Self::Usual if is_prompted => vec![PROMPT, COMPLETION],
            Self::Usual => vec![TEXT],
            Self::Text(name) => vec![name],
            Self::Prompted { named, .. } => named.iter().map(String::as_str).collect(),
        }
    }

    /// The parts of the prompt that are `present`, though the user did not name them.
    pub(super) fn unnamed_parts(&self, present: &[String]) -> Vec<&str> {
        let Self::Prompted { prompt, named, .. } = self else { return Vec::new() };
        let parts = prompt.iter().map(String::as_str);
        parts.filter(|part| has(present, part) && !has(named, part)).collect()
    }

    /// The names at which it looks when those that it needs are empty.
    pub(super) fn fallbacks(&self) -> impl Iterator<Item = &str> {
        let is_usual = matches!(self, Self::Usual);
        [TEXT].into_iter().chain(OTHER_TEXTS).filter(move |_| is_usual)
    }

    /// Whether all that matters of the field `name` is whether it is empty.
    pub(super) fn only_looks_at(&self, name: &str) -> bool {
        matches!(self, Self::Usual) && OTHER_TEXTS.contains(&name)
    }

    /// A null is empty text. So is a missing field, as many exporters write a null, unless the
    /// text may be there under a name that is not among the `first_names` of the file.
    pub(super) fn example(
        &self,
        mut object: Object,
        first_names: &[String],
    ) -> Result<Example, String> {
        let is_usual_prompted = matches!(self, Self::Usual) && is_prompted(&object)?;
        let mut take = |name: &str| take_text(&mut object, name, first_names);
        let (prompt, text) = match self {
            Self::Usual if is_usual_prompted => (Some(take(PROMPT)?), take(COMPLETION)?),
            Self::Usual => (None, take(TEXT)?),
            Self::Text(name) => (None, take(name)?),
            Self::Prompted { prompt, completion, named } => {
                let mut parts = Vec::new();
                for name in prompt {
                    parts.push(match object.get(name) {
                        _ if has(named, name) => take_text(&mut object, name, first_names)?,
                        Some(Value::String(text)) => text.clone(),
                        Some(other) if is_filled(other) => {
                            return Err(self.unusable_part(name, json::kind(other)));
                        }
                        _ => String::new(),
                    });
                }
                parts.retain(|part| !part.is_empty());
                (Some(parts.join("\n")), take_text(&mut object, completion, first_names)?)
            }
        };
        Ok(Example { prompt, text })
    }

    /// The message for a part of the prompt that the user did not name, and that is no text.
    pub(super) fn unusable_part(&self, name: &str, kind: &str) -> String {
        format!(
            "the field {name:?} belongs to the prompt, but is {kind}, not a string; \
             make it one, or leave it out with --fields {}",
            self.needed(&[]).join("+,")
        )
    }
}

/// Whether the usual fields of a record make a prompt and a completion, and not a text. Data sets
/// that were joined have all three in every record, and null in those that they do not use.
fn is_prompted(object: &Object) -> Result<bool, String> {
    let fills = |name: &str| object.get(name).is_some_and(is_filled);
    if fills(TEXT) {
        return Ok(fills(COMPLETION) && object.contains_key(PROMPT));
    }
    let is_null = |name: &str| object.get(name).is_none_or(Value::is_null);
    if is_null(TEXT)
        && is_null(COMPLETION)
        && (object.contains_key(TEXT) || object.contains_key(COMPLETION))
        && let Some(other) = OTHER_TEXTS.into_iter().find(|name| fills(name))
    {
        return Err(format!(
            "this record has its text in {other:?}, and not in {TEXT:?} or {COMPLETION:?}; \
             give all records the same fields, or choose with --fields"
        ));
    }
    Ok(object.contains_key(COMPLETION) || (object.contains_key(PROMPT) && is_null(TEXT)))
}

fn take_text(object: &mut Object, name: &str, first_names: &[String]) -> Result<String, String> {
    let may_be_renamed = |(name, value): (&String, &Value)| {
        (value.is_string() || value.is_array() || value.is_object()) && !first_names.contains(name)
    };
    match object.get_mut(name).map(Value::take) {
        Some(Value::String(text)) => Ok(text),
        None if object.iter().any(may_be_renamed) => Err(lacking(name, object.keys())),
        Some(Value::Null) | None => Ok(String::new()),
        Some(other) => Err(format!("the field {name:?} is {}, not a string", json::kind(&other))),
    }
}

fn is_filled(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        _ => true,
    }
}

fn has(names: &[String], name: &str) -> bool {
    names.iter().any(|other| other == name)
}

/// The message for a record that lacks the field `name`.
fn lacking<'a>(name: &str, present: impl Iterator<Item = &'a String>) -> String {
    format!(
        "there is no field {name:?}, only {:?}; choose with --fields NAME or \
         --fields PROMPT,COMPLETION",
        present.take(NAMES_SHOWN).collect::<Vec<_>>()
    )
}

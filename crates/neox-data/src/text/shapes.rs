//! The shapes that a record can have, and the example that each gives.

use serde_json::Value;

use super::conversation::{self, CONVERSATIONS, SYSTEM_PROMPTS, listed};
use super::json::{self, Object};
use super::{Names, Side};
use crate::prompts::{Example, PromptTemplate, Turn};

pub(super) const TEXT: &str = "text";
pub(super) const PROMPT: &str = "prompt";
pub(super) const COMPLETION: &str = "completion";
pub(super) const INSTRUCTION: &str = "instruction";
/// The completions that go with an instruction, in Alpaca and in Dolly.
pub(super) const OUTPUTS: [&str; 2] = ["output", "response"];
pub(super) const SIDES: [&str; 2] = ["chosen", "rejected"];
/// The fields over which instruction sets spread one prompt, in the order that they are read in.
pub(super) const PROMPT_PARTS: [&str; 10] = [
    SYSTEM_PROMPTS[0],
    SYSTEM_PROMPTS[1],
    "history",
    INSTRUCTION,
    "context",
    "passage",
    "question",
    "input",
    "choices",
    "options",
];
/// Where a record of a joined data set has its text, if the usual fields are null.
#[rustfmt::skip]
pub(super) const OTHER_TEXTS: [&str; 14] = [
    "content", "contents", "raw_content", "body", "document", "article", "story", "passage",
    "sentence", "code", "output", "response", "answer", "target",
];
/// Most names that a message lists.
const NAMES_SHOWN: usize = 20;

/// Fields that make a prompt, and the one that answers it.
#[derive(Clone, Debug)]
pub(super) struct Pair {
    /// Joined by line ends, less those that are empty.
    pub parts: Vec<String>,
    /// Those of them that the user named, which must be there.
    pub named: Vec<String>,
    pub completion: String,
    /// Whether a record's system prompt is a turn, though no part of the joined prompt.
    pub has_system_turn: bool,
}

impl Pair {
    /// As [`Names::Prompted`] means them, in a file that has the names `present`.
    pub(super) fn new(prompt: &str, completion: &str, present: &[String]) -> Self {
        let named: Vec<String> = match present.iter().any(|name| name == prompt) {
            true => vec![prompt.to_owned()],
            false => {
                prompt.strip_suffix('+').unwrap_or(prompt).split('+').map(Into::into).collect()
            }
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
        Self { parts, named, completion: completion.to_owned(), has_system_turn: prompt == PROMPT }
    }

    /// The message for a part of the prompt that the user did not name, and that is no text.
    pub(super) fn unusable_part(&self, name: &str, kind: &str) -> String {
        let (prompt, completion) = (self.named.join("+") + "+", self.completion.clone());
        format!(
            "the field {name:?} belongs to the prompt, but is {kind}, not a string; \
             make it one, or leave it out with --fields {}",
            Names::Prompted { prompt, completion }
        )
    }
}

/// One record's fields, and what its file has said of them.
pub(super) struct Reading<'a> {
    pub object: &'a Object,
    /// A missing field is empty, as many exporters write a null, unless its text may be there
    /// under a name that is not among these.
    pub first_names: &'a [String],
    pub template: Option<&'a PromptTemplate>,
}

impl Reading<'_> {
    /// Data sets that were joined have the fields of several shapes in every record, and null in
    /// those that they do not use.
    pub(super) fn usual(&self) -> Result<Example, String> {
        let (has, fills) = (|name| self.object.contains_key(name), |name| self.fills(name));
        let pair = |prompt, completion| self.pair(&Pair::new(prompt, completion, self.first_names));
        if fills(TEXT) {
            return if fills(COMPLETION) && has(PROMPT) {
                pair(PROMPT, COMPLETION)
            } else {
                self.one(TEXT)
            };
        } else if fills(COMPLETION) {
            let prompt =
                [PROMPT].into_iter().chain(CONVERSATIONS).chain([INSTRUCTION]).find(|it| fills(it));
            return pair(prompt.unwrap_or(PROMPT), COMPLETION);
        } else if let Some(name) = CONVERSATIONS.into_iter().find(|name| fills(name)) {
            return match self.one(name)? {
                Example::Text(_) => {
                    Err(format!("the field {name:?} is not a list of turns in JSON"))
                }
                conversation => Ok(conversation),
            };
        } else if let Some(output) = OUTPUTS.into_iter().find(|name| fills(name))
            && has(INSTRUCTION)
        {
            return pair(INSTRUCTION, output);
        }
        let is_null = |name| self.object.get(name).is_none_or(Value::is_null);
        if is_null(TEXT)
            && is_null(COMPLETION)
            && (has(TEXT) || has(COMPLETION))
            && let Some(other) = OTHER_TEXTS.into_iter().chain(SIDES).find(|name| fills(name))
        {
            return Err(format!(
                "this record has its text in {other:?}, and not in {TEXT:?} or {COMPLETION:?}; \
                 give all records the same fields, or choose with --fields"
            ));
        }
        match has(COMPLETION) || (has(PROMPT) && is_null(TEXT)) {
            true => pair(PROMPT, COMPLETION),
            false if fills(INSTRUCTION) && is_null(TEXT) => pair(INSTRUCTION, OUTPUTS[0]),
            false => self.one(TEXT),
        }
    }

    /// A text or a conversation.
    pub(super) fn one(&self, name: &str) -> Result<Example, String> {
        match self.object.get(name) {
            Some(value) if let Some(turns) = listed(name, value).filter(|_| name != TEXT) => {
                self.conversation(conversation::turns(name, turns)?)
            }
            Some(value @ (Value::Number(_) | Value::Bool(_))) => Err(no_string(name, value)),
            _ => self.text(name).map(Example::Text),
        }
    }

    /// A prompt alone, or a conversation.
    pub(super) fn question(&self, pair: &Pair) -> Result<Example, String> {
        match &pair.named[..] {
            [only] if self.turns(only)?.is_some() => self.one(only),
            _ => self.pair(pair),
        }
    }

    pub(super) fn pair(&self, pair: &Pair) -> Result<Example, String> {
        let history = match &pair.named[..] {
            [only] => self.turns(only)?,
            _ => None,
        };
        let answers = self.turns(&pair.completion)?;
        let (system, prompt) =
            if history.is_none() { self.prompt(pair)? } else { Default::default() };
        if history.is_none() && answers.is_none() {
            let own = conversation::system_prompt(self.object).filter(|_| pair.has_system_turn);
            return Ok(Example::Prompted {
                prompt: Example::joined(&system, &prompt),
                as_turns: Some([own.map_or(system, Into::into), prompt]),
                completion: self.text(&pair.completion)?,
            });
        }
        let answers = match answers {
            Some(turns) => turns,
            None => vec![Turn::assistant(&self.text(&pair.completion)?)],
        };
        self.after(history.unwrap_or_else(|| vec![Turn::user(&prompt)]), answers)
    }

    /// A preference, as its prompt and one `side`. Without a prompt, the sides are whole
    /// conversations or texts, and the prompt is how both begin.
    pub(super) fn preference(&self, prompt: Option<&str>, side: Side) -> Result<Example, String> {
        let name = SIDES[side as usize];
        let example = |name| match (prompt, SIDES.map(|name| self.turns(name))) {
            (_, [Ok(Some(chosen)), Ok(Some(rejected))])
                if chosen.len() > 1 && chosen.first() == rejected.first() =>
            {
                let pairs = chosen.iter().zip(&rejected).take(chosen.len().min(rejected.len()) - 1);
                let shared = pairs.take_while(|(ours, theirs)| ours == theirs).count();
                let mut history = if name == SIDES[0] { chosen } else { rejected };
                let answers = history.split_off(shared);
                self.after(history, answers)
            }
            (Some(prompt), _) => self.pair(&Pair::new(prompt, name, self.first_names)),
            (None, _) => {
                let may_be_prompt = |(name, value): (&String, &Value)| {
                    !SIDES.contains(&&**name)
                        && value.as_str().is_some_and(|it| it.trim().contains(' '))
                };
                if let Some((name, _)) = self.object.iter().find(|&field| may_be_prompt(field)) {
                    return Err(format!(
                        "there is no field {PROMPT:?}; if {name:?} is the prompt, rename it or give \
                         --prompt-template '{{{{ {name} }}}}', and if not, remove it"
                    ));
                }
                let (chosen, rejected) = (self.text(SIDES[0])?, self.text(SIDES[1])?);
                let pairs = chosen.char_indices().zip(rejected.chars());
                let shared = pairs.take_while(|((_, ours), theirs)| ours == theirs);
                let cut = shared.filter(|(_, both)| both.is_whitespace()).last();
                let cut = cut.ok_or_else(|| lacking(PROMPT, self.object.keys()))?.0.0;
                let whole = if name == SIDES[0] { chosen } else { rejected };
                let (prompt, completion) = (whole[..cut].to_owned(), whole[cut..].to_owned());
                Ok(Example::Prompted { prompt, as_turns: None, completion })
            }
        };
        match example(SIDES[1 - side as usize])?.is_empty() {
            true => Ok(Example::Text(String::new())),
            false => example(name),
        }
    }

    /// The system prompt and the rest.
    fn prompt(&self, pair: &Pair) -> Result<(String, String), String> {
        let (mut system, mut rest) = (Vec::new(), Vec::new());
        let fills_template = self
            .template
            .filter(|it| it.variables.iter().all(|name| self.first_names.contains(name)));
        if let Some(template) = fills_template {
            for name in template.variables.iter().filter(|name| !self.object.contains_key(*name)) {
                self.text(name)?;
            }
            return Ok((String::new(), template.render(|name| self.object.get(name))?));
        }
        for name in &pair.parts {
            let text = match self.object.get(name) {
                _ if pair.named.contains(name) => self.text(name)?,
                Some(Value::String(text)) => text.clone(),
                Some(other) if self.fills(name) => {
                    return Err(pair.unusable_part(name, json::kind(other)));
                }
                _ => continue,
            };
            let is_system = SYSTEM_PROMPTS.iter().any(|part| part.eq_ignore_ascii_case(name));
            let into = if is_system && rest.is_empty() { &mut system } else { &mut rest };
            into.extend((!text.is_empty()).then_some(text));
        }
        let prompt = rest.join("\n");
        Ok((system.join("\n"), self.template.map_or(Ok(prompt.clone()), |it| it.around(&prompt))?))
    }

    /// `answers`, after turns that are only read.
    fn after(&self, mut history: Vec<Turn>, answers: Vec<Turn>) -> Result<Example, String> {
        history.iter_mut().for_each(|turn| turn.counts = false);
        history.extend(answers);
        self.conversation(history)
    }

    fn conversation(&self, turns: Vec<Turn>) -> Result<Example, String> {
        conversation::with_extras(turns, self.object).map(Example::Conversation)
    }

    fn turns(&self, name: &str) -> Result<Option<Vec<Turn>>, String> {
        let turns = self.object.get(name).and_then(|value| listed(name, value));
        turns.map(|turns| conversation::turns(name, turns)).transpose()
    }

    /// A class is often a number or a boolean, which a table would have spelt out.
    fn text(&self, name: &str) -> Result<String, String> {
        let may_be_renamed = |(name, value): (&String, &Value)| {
            (value.is_string() || value.is_array() || value.is_object())
                && !self.first_names.contains(name)
        };
        match self.object.get(name) {
            Some(Value::String(text)) => Ok(text.clone()),
            None if self.object.iter().any(may_be_renamed) => {
                Err(lacking(name, self.object.keys()))
            }
            Some(Value::Null) | None => Ok(String::new()),
            Some(class @ (Value::Number(_) | Value::Bool(_))) => Ok(class.to_string()),
            Some(other) => Err(no_string(name, other)),
        }
    }

    fn fills(&self, name: &str) -> bool {
        match self.object.get(name) {
            None | Some(Value::Null) => false,
            Some(Value::String(text)) => !text.is_empty(),
            Some(Value::Array(items)) => !items.is_empty(),
            _ => true,
        }
    }
}

fn no_string(name: &str, value: &Value) -> String {
    format!("the field {name:?} is {}, not a string", json::kind(value))
}

/// The message for a record that lacks the field `name`.
pub(super) fn lacking<'a>(name: &str, present: impl Iterator<Item = &'a String>) -> String {
    format!(
        "there is no field {name:?}, only {:?}; choose with --fields NAME or \
         --fields PROMPT,COMPLETION",
        present.take(NAMES_SHOWN).collect::<Vec<_>>()
    )
}

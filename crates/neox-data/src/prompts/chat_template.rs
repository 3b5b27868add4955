//! A chat template, with the special tokens of one tokenizer.

use std::collections::BTreeMap;

use jiff::civil::Date;
use minijinja::Value;
use minijinja::value::Serde;

use super::jinja::Program;
use super::{Conversation, Turn};
use crate::Tokenizer;

/// Stands for an answer, so that its place in a rendering can be found. No text has it.
pub(super) const MARK: &str = "\u{10fffd}";

pub(super) struct ChatTemplate {
    usual: Program,
    /// Some models have another template for conversations with tools.
    with_tools: Option<Program>,
    /// Such as `bos_token`.
    tokens: BTreeMap<String, Value>,
    /// What closes an assistant's turn, less whitespace. It is usually one special token.
    pub terminator: String,
    /// That, and the text of each token at which the model stops.
    pub ends: Vec<String>,
    pub reads_tools: bool,
    /// The added token that opens a prompt, and the text that closes it. Either may be empty.
    frame: [String; 2],
}

impl ChatTemplate {
    /// `templates` is one, or a list of them by name.
    pub(super) fn new(
        templates: &serde_json::Value,
        date: Date,
        tokenizer: &Tokenizer,
    ) -> Result<Self, String> {
        let named = |name: &str| {
            let entry = templates.as_array()?.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str()
        };
        let usual = templates.as_str().or(named("default")).ok_or("none is named \"default\"")?;
        let usual = Program::compile(usual, date)?;
        let with_tools = named("tool_use").map(|it| Program::compile(it, date)).transpose()?;
        let reads_tools = with_tools.is_some() || usual.variables().iter().any(|it| it == "tools");
        let tokens = tokenizer.special_tokens().into_iter().map(|(role, it)| (role, it.into()));
        let (tokens, (terminator, ends, frame)) = (tokens.collect(), Default::default());
        let mut template = Self { usual, with_tools, tokens, terminator, ends, reads_tools, frame };

        // An earlier turn may end otherwise than the last.
        let probe = template.bind(&Conversation::of_pair("", "Hello.", ""));
        let closing = |turns: &[Turn]| {
            let rendered = probe.continued(1, turns)?;
            let (_, after) =
                rendered.split_once(MARK).ok_or("it leaves out the assistant's turns")?;
            let line = after.trim().lines().next().unwrap_or_default();
            Ok::<_, String>(
                line[..tokenizer.first_added_end(line).unwrap_or(line.len())].to_owned(),
            )
        };
        let marked = marked_turns();
        let last = closing(&marked[..1])?;
        if last.is_empty() {
            return Err("it puts nothing after an answer, so a model cannot learn to stop".into());
        }
        let earlier = closing(&marked).ok().filter(|end| !end.is_empty());
        template.ends = tokenizer.end_marks().chain(earlier).chain([last.clone()]).collect();
        template.terminator = last;

        let prompt = template.bind(&Conversation::of_pair("", MARK, "")).prompt(1)?;
        let (before, after) = prompt.split_once(MARK).ok_or("it leaves out the user's turns")?;
        let opening = &before[..tokenizer.first_added_end(before).unwrap_or(0)];
        template.frame = [opening, after].map(|text| text.trim().to_owned());
        Ok(template)
    }

    /// Whether `prompt` has been through this template already.
    pub(super) fn has_rendered(&self, prompt: &str) -> bool {
        let ([opening, closing], prompt) = (&self.frame, prompt.trim());
        // A full stop or a colon would be no sign.
        !opening.is_empty() && prompt.starts_with(opening)
            || closing.len() > 4 && prompt.ends_with(closing)
    }

    pub(super) fn bind(&self, conversation: &Conversation) -> Bound<'_> {
        let Conversation { turns, extras } = conversation;
        let program = self.with_tools.as_ref().filter(|_| extras.contains_key("tools"));
        let mut context = self.tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), Value::from(()))));
        context.extend(extras.iter().map(|(name, value)| (name.clone(), Serde(value).into())));
        let turns = turns.iter().map(message).collect();
        Bound { program: program.unwrap_or(&self.usual), context, turns }
    }
}

/// An answer that is only the mark, and one more exchange to make it an earlier one.
pub(super) fn marked_turns() -> [Turn; 3] {
    [Turn::assistant(MARK), Turn::user("Go on."), Turn::assistant("Yes.")]
}

fn message(turn: &Turn) -> Value {
    Serde(&turn.fields).into()
}

/// A template and one conversation, whose beginnings it can render too.
pub(super) struct Bound<'a> {
    program: &'a Program,
    context: BTreeMap<String, Value>,
    turns: Vec<Value>,
}

impl Bound<'_> {
    pub(super) fn whole(&self) -> Result<String, String> {
        self.render(self.turns.clone(), false)
    }

    /// What a model is given to answer the first `count` turns.
    pub(super) fn prompt(&self, count: usize) -> Result<String, String> {
        self.render(self.turns[..count].to_vec(), true)
    }

    /// The first `count` turns, with `others` in place of the rest.
    pub(super) fn continued(&self, count: usize, others: &[Turn]) -> Result<String, String> {
        let turns = self.turns[..count].iter().cloned().chain(others.iter().map(message));
        self.render(turns.collect(), false)
    }

    fn render(&self, turns: Vec<Value>, asks: bool) -> Result<String, String> {
        let own = [("messages", turns.into()), ("add_generation_prompt", asks.into())];
        let given = self.context.iter().map(|(name, value)| (name.as_str(), value.clone()));
        self.program.render(Value::from_pairs(given.chain(own)))
    }
}

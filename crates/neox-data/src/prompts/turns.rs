//! What a record says, before it is put in any model's form.

use serde_json::{Map, Value};

/// One record.
pub(crate) enum Example {
    /// All of it is trained on.
    Text(String),
    /// Only the completion is.
    Prompted {
        /// As it is joined to the completion.
        prompt: String,
        /// As a system turn, which may be empty, and a user's. The start of a text has none.
        as_turns: Option<[String; 2]>,
        completion: String,
    },
    Conversation(Conversation),
}

impl Example {
    /// A prompt as one text, with its system prompt on a line before it.
    pub(crate) fn joined(system: &str, prompt: &str) -> String {
        let between = if system.is_empty() || prompt.is_empty() { "" } else { "\n" };
        [system, between, prompt].concat()
    }

    /// Whether it has nothing to train on. It is then left out before it is tokenised, since some
    /// tokenizers start even an empty text with a token.
    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) | Self::Prompted { completion: text, .. } => text.is_empty(),
            Self::Conversation(conversation) => conversation.answers().next().is_none(),
        }
    }

    /// It, up to the end of its last answer. A text has none.
    pub(crate) fn answered(mut self) -> Option<Self> {
        if let Self::Conversation(conversation) = &mut self {
            conversation.turns.truncate(conversation.answers().last()? + 1);
        }
        (!matches!(self, Self::Text(_)) && !self.is_empty()).then_some(self)
    }

    /// Whether it has no prompt either.
    pub(crate) fn is_blank(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::Prompted { prompt, completion, .. } => prompt.is_empty() && completion.is_empty(),
            Self::Conversation(conversation) => conversation.turns.is_empty(),
        }
    }
}

/// Turns, with what else a chat template may be given.
#[derive(Clone, Default)]
pub(crate) struct Conversation {
    pub turns: Vec<Turn>,
    /// `tools`, and a record's `chat_template_kwargs`.
    pub extras: Map<String, Value>,
}

impl Conversation {
    /// A user's turn and the assistant's, after a system turn unless that is empty.
    pub(crate) fn of_pair(system: &str, prompt: &str, completion: &str) -> Self {
        let system = (!system.is_empty()).then(|| Turn::system(system));
        let turns = system.into_iter().chain([Turn::user(prompt), Turn::assistant(completion)]);
        Self { turns: turns.collect(), ..Self::default() }
    }

    /// The places of the turns that are trained on.
    pub(crate) fn answers(&self) -> impl Iterator<Item = usize> {
        let counts = |turn: &Turn| {
            turn.counts && (!turn.content().is_empty() || turn.called_tools().next().is_some())
        };
        (0..self.turns.len()).filter(move |&at| counts(&self.turns[at]))
    }
}

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    /// `role`, `content` and any others, as a template reads them.
    pub(crate) fields: Map<String, Value>,
    /// Only an assistant's turn can be trained on.
    pub(crate) counts: bool,
}

impl Turn {
    pub(crate) const ASSISTANT: &str = "assistant";

    /// Instructions that come before the conversation.
    pub fn system(content: &str) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: &str) -> Self {
        Self::new("user", content)
    }

    /// What the model says.
    pub fn assistant(content: &str) -> Self {
        Self::new(Self::ASSISTANT, content)
    }

    pub(crate) fn new(role: &str, content: &str) -> Self {
        let fields = [("role".into(), role.into()), ("content".into(), content.into())];
        Self { fields: Map::from_iter(fields), counts: role == Self::ASSISTANT }
    }

    pub(crate) fn role(&self) -> &str {
        self.text("role")
    }

    pub(crate) fn content(&self) -> &str {
        self.text("content")
    }

    /// The name in each of its tool calls, which may be empty.
    pub(crate) fn called_tools(&self) -> impl Iterator<Item = &str> {
        let calls = self.fields.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
        calls.map(|call| call.get("function").unwrap_or(call)["name"].as_str().unwrap_or_default())
    }

    fn text(&self, name: &str) -> &str {
        self.fields.get(name).and_then(Value::as_str).unwrap_or_default()
    }
}

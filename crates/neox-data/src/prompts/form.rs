//! The form in which a model is prompted.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::tokenizer::PROMPT_FORM;
use crate::{Result, Tokenizer, read_text};

const PLAIN: &str = include_str!("plain.jinja");
const JOINED: &str = include_str!("joined.jinja");

/// How prompts are put to a model. A run records the form that it was trained in, and whatever
/// prompts it later starts from that. The default leaves all to the model's tokenizer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PromptForm {
    /// Unset, a record's prompt becomes a turn if there is a chat template, and a typed one does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub style: Option<Style>,
    /// In place of the tokenizer's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// The day that a chat template takes for today, so that a run's tokens stay the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub date: Option<String>,
    /// Builds a prompt from a record's fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_template: Option<String>,
    /// The `--fields` of training, which serve again for any file that has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<String>,
    /// The system turn of a question or a typed prompt that has none. It is never recorded.
    #[serde(skip)]
    pub system: Option<String>,
}

/// What becomes of a prompt and its completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    /// They are a user's and an assistant's turn.
    Chat,
    /// One follows the other, with nothing between.
    Joined,
    /// The same, for prompts that spell out the chat template's marks themselves.
    Prerendered,
}

impl PromptForm {
    /// The form that an export of neox8's has on record, or else the default.
    pub fn of_export(tokenizer: &Tokenizer) -> Self {
        let recorded = tokenizer.conventions().remove(PROMPT_FORM);
        recorded.and_then(|form| serde_json::from_value(form).ok()).unwrap_or_default()
    }

    /// This form, with the user's `choice` of a chat template: `auto`, `none`, `plain` or a file.
    pub fn with_chat(self, choice: Option<&Path>, tokenizer: &Tokenizer) -> Result<Self> {
        let Some(choice) = choice else { return Ok(self) };
        let (style, chat_template) = match &*choice.to_string_lossy().to_lowercase() {
            "auto" => return Ok(self),
            "none" => (Style::Joined, None),
            "plain" => (Style::Chat, Some(built_in(PLAIN, tokenizer))),
            _ => (Style::Chat, Some(read_text(choice)?)),
        };
        Ok(Self { style: Some(style), chat_template, ..self })
    }

    /// This form, with the user's prompt template if there is one. An empty one removes it.
    pub fn with_prompt_template(self, template: Option<&str>) -> Self {
        let Some(template) = template else { return self };
        Self { prompt_template: (!template.is_empty()).then(|| template.to_owned()), ..self }
    }

    /// What a new run takes from a model of this form. The rest belongs to the earlier run's data.
    pub fn inherited(self, tokenizer: &Tokenizer) -> Self {
        // A model without a template joins prompts anyway, and has a better form for conversations.
        let is_kept = |style: &Style| match style {
            Style::Chat => true,
            Style::Joined => tokenizer.has_chat_template(),
            Style::Prerendered => false,
        };
        let style = self.style.filter(is_kept);
        let Self { chat_template, prompt_template, .. } = self;
        Self { style, chat_template, prompt_template, ..Self::default() }
    }

    /// Whether tokens that were made in the form `found` suit a model of this one.
    pub fn suits(&self, found: &Self) -> bool {
        let differ = |ours: &Option<String>, theirs: &Option<String>| {
            ours.as_ref().zip(theirs.as_ref()).is_some_and(|(ours, theirs)| ours != theirs)
        };
        let styles = [self.style, found.style];
        !(styles.contains(&Some(Style::Chat)) && styles.contains(&Some(Style::Joined))
            || differ(&self.chat_template, &found.chat_template)
            || differ(&self.prompt_template, &found.prompt_template))
    }

    /// What renders conversations, as `tokenizer_config.json` holds it: one template, or several
    /// by name.
    pub(crate) fn templates(&self, tokenizer: &Tokenizer) -> Value {
        match (self.style, &self.chat_template) {
            (Some(Style::Joined), _) => built_in(JOINED, tokenizer).into(),
            (_, Some(template)) => template.as_str().into(),
            (_, None) => own_templates(tokenizer)
                .cloned()
                .unwrap_or_else(|| built_in(PLAIN, tokenizer).into()),
        }
    }
}

impl Tokenizer {
    /// Whether its model comes with a chat template.
    pub fn has_chat_template(&self) -> bool {
        own_templates(self).is_some()
    }
}

/// The one that an export gets to keep other programs from adding theirs does not count.
fn own_templates(tokenizer: &Tokenizer) -> Option<&Value> {
    tokenizer.chat_templates().filter(|it| !it.as_str().is_some_and(|text| text.ends_with(JOINED)))
}

fn built_in(template: &str, tokenizer: &Tokenizer) -> String {
    let start = tokenizer.start_text();
    let start = (!start.is_empty()).then(|| format!("{{{{- {} -}}}}\n", Value::from(start)));
    start.unwrap_or_default() + template
}

//! Puts examples and prompts in one model's form.

use std::sync::{Once, OnceLock};

use jiff::civil::Date;
use serde_json::json;

use super::chat_template::ChatTemplate;
use super::spans::Rendered;
use super::{Conversation, Example, PromptForm, PromptTemplate, Style, Turn};
use crate::progress::note;
use crate::sample::Stretch;
use crate::tokenizer::{CHAT_TEMPLATE, Encoder, PROMPT_FORM};
use crate::{Conventions, Error, Result, Tokenizer};

/// Each answer's place takes a rendering of the turns before it.
const MAX_TURNS: usize = 2000;

/// A tokenizer and a [`PromptForm`].
pub struct Prompter<'a> {
    tokenizer: &'a Tokenizer,
    form: PromptForm,
    date: Date,
    /// Compiled on first use, so that a faulty template does not keep a model from plain text.
    template: OnceLock<Result<ChatTemplate, String>>,
    tools_note: Once,
}

/// What a record asks of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    /// The prompt, or the last turn before the answer, without the chat template.
    pub prompt: String,
    /// All that the model is given.
    pub ids: Vec<u32>,
    /// What the model would be trained to write before its end token, if the record says.
    pub answer: Option<String>,
}

impl<'a> Prompter<'a> {
    /// Nothing can fail until a template is needed.
    pub fn new(tokenizer: &'a Tokenizer, form: &PromptForm) -> Self {
        let date = form.date.as_ref().and_then(|date| date.parse().ok());
        Self {
            tokenizer,
            form: form.clone(),
            date: date.unwrap_or_else(|| jiff::Zoned::now().date()),
            template: OnceLock::new(),
            tools_note: Once::new(),
        }
    }

    /// Whether the model was trained on turns, so that a typed prompt should be one.
    pub fn chats(&self) -> bool {
        self.form.style == Some(Style::Chat)
    }

    /// A typed prompt inside the prompt template, if there is one.
    pub fn fill(&self, prompt: &str) -> Result<String> {
        let Some(source) = &self.form.prompt_template else { return Ok(prompt.to_owned()) };
        PromptTemplate::new(source).and_then(|it| it.around(prompt)).map_err(Error::Invalid)
    }

    /// The ids of a typed prompt: [filled](Self::fill) in, and as a user's turn if the model
    /// [chats](Self::chats) or the form has a system turn.
    pub fn prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        let prompt = self.fill(prompt)?;
        match self.chats() || self.form.system.is_some() {
            true => self.chat(&[Turn::user(&prompt)]),
            false => self.tokenizer.encode_prompt(&prompt),
        }
    }

    /// The ids that ask for the assistant's turn after `turns`.
    pub fn chat(&self, turns: &[Turn]) -> Result<Vec<u32>> {
        self.ask(&Conversation { turns: turns.to_vec(), ..Conversation::default() }, turns.len())
    }

    /// The text that closes an assistant's turn. Generation must stop there, though it may be none
    /// of the tokenizer's [end tokens](Tokenizer::end_tokens), or several tokens.
    pub fn end_of_turn(&self) -> Result<&str> {
        Ok(&self.template()?.terminator)
    }

    /// The tokenizer of an export, which makes other programs prompt in this form and stop in time.
    /// `None` if the model's own does.
    pub fn tokenizer_for_export(&self) -> Result<Option<Tokenizer>> {
        if matches!(self.form.style, None | Some(Style::Prerendered)) {
            return Ok(None);
        }
        let recorded = PromptForm { chat_template: None, ..self.form.clone() };
        let conventions = Conventions::from_iter([
            (CHAT_TEMPLATE.to_owned(), self.form.templates(self.tokenizer)),
            (PROMPT_FORM.to_owned(), json!(recorded)),
        ]);
        Ok(Some(self.tokenizer.amended(conventions, self.end_of_turn()?)))
    }

    pub(crate) fn tokenizer(&self) -> &'a Tokenizer {
        self.tokenizer
    }

    /// What to record of examples that came out in `style`.
    pub(crate) fn form_in(&self, style: Style) -> PromptForm {
        let is_dated = self.form.templates(self.tokenizer).to_string().contains("strftime_now");
        let date = (is_dated && style == Style::Chat).then(|| self.date.to_string());
        PromptForm { style: Some(style), date, ..self.form.clone() }
    }

    /// All that decides the tokens of prompts, beside the tokenizer's fingerprint and the records.
    pub(crate) fn fingerprint(&self) -> String {
        let (form, tokens) = (self.form_in(Style::Chat), self.tokenizer.special_tokens());
        json!([self.form.style, form, self.form.templates(self.tokenizer), tokens]).to_string()
    }

    /// The tokens of `example`, and their style unless it is a text. If `ends`, they close with an
    /// end token, as turns do anyway.
    pub(crate) fn encode(
        &self,
        example: &Example,
        encoder: &mut Encoder,
        ends: bool,
    ) -> Result<(Stretch, Option<Style>)> {
        let pair;
        let conversation = match example {
            Example::Text(text) => return Ok((encoder.encode_example(None, text, ends)?, None)),
            Example::Prompted { prompt, as_turns, completion } => {
                let style = self.style_of(prompt, as_turns.is_some())?;
                let (Style::Chat, Some([system, user])) = (style, as_turns) else {
                    return Ok((
                        encoder.encode_example(Some(prompt), completion, ends)?,
                        Some(style),
                    ));
                };
                pair = Conversation::of_pair(system, user, completion);
                &pair
            }
            Example::Conversation(conversation) => conversation,
        };
        let Rendered { text, answers } = self.render(conversation)?;
        let counted: Vec<_> = answers.iter().map(|answer| answer.body.start..answer.end).collect();
        let style = self.form.style.unwrap_or(Style::Chat);
        Ok((self.tokenizer.encode_spans(&text, &counted)?, Some(style)))
    }

    /// A text is taken as a typed prompt. A conversation's answer is its last turn, if that is one.
    pub(crate) fn question(&self, example: Example) -> Result<Question> {
        let conversation = match example {
            Example::Text(prompt) => {
                return Ok(Question { ids: self.prompt(&prompt)?, prompt, answer: None });
            }
            Example::Prompted { prompt, as_turns, completion } => {
                let style = self.style_of(&prompt, as_turns.is_some())?;
                let (Style::Chat, Some([system, user])) = (style, &as_turns) else {
                    let lacks_system = as_turns.is_none_or(|[_, user]| user == prompt);
                    let system = self.form.system.as_deref().filter(|_| lacks_system);
                    let ids = self
                        .tokenizer
                        .encode_prompt(&Example::joined(system.unwrap_or(""), &prompt))?;
                    let answer = (!completion.is_empty()).then_some(completion);
                    return Ok(Question { prompt, ids, answer });
                };
                Conversation::of_pair(system, user, &completion)
            }
            Example::Conversation(conversation) => conversation,
        };
        let turns = &conversation.turns;
        let is_answered = turns.last().is_some_and(|last| last.role() == Turn::ASSISTANT);
        let asked = turns.len() - usize::from(is_answered);
        let mut answer = None;
        if conversation.answers().any(|at| at == asked) {
            let Rendered { text, mut answers } = self.render(&conversation)?;
            answer = answers.pop().map(|last| text[last.body].to_owned());
        }
        let prompt = turns[..asked].last().map_or("", Turn::content).to_owned();
        Ok(Question { prompt, ids: self.ask(&conversation, asked)?, answer })
    }

    /// What becomes of a record's `prompt`.
    fn style_of(&self, prompt: &str, may_be_turn: bool) -> Result<Style> {
        Ok(match self.form.style {
            Some(Style::Chat) if !may_be_turn => Style::Prerendered,
            Some(style) => style,
            None if !self.tokenizer.has_chat_template() => Style::Joined,
            None if !may_be_turn => Style::Prerendered,
            None if self.template()?.has_rendered(prompt) => Style::Prerendered,
            None => Style::Chat,
        })
    }

    fn ask(&self, conversation: &Conversation, count: usize) -> Result<Vec<u32>> {
        let has_system = conversation.turns.first().is_some_and(|first| first.role() == "system");
        let system = self.form.system.as_deref().filter(|_| !has_system).map(Turn::system);
        let turns = [system.as_slice(), &conversation.turns[..count]].concat();
        let asked = Conversation { turns, extras: conversation.extras.clone() };
        let text = self.template()?.bind(&asked).prompt(asked.turns.len()).map_err(refusal)?;
        self.tokenizer.encode_bare(&text)
    }

    fn render(&self, conversation: &Conversation) -> Result<Rendered> {
        let (template, turns) = (self.template()?, conversation.turns.len());
        if turns > MAX_TURNS {
            return Err(Error::Invalid(format!("{turns} turns are over the limit of {MAX_TURNS}")));
        }
        if !template.reads_tools && conversation.extras.contains_key("tools") {
            self.tools_note.call_once(|| {
                note(format_args!(
                    "warning: the model's chat template has no place for tools, so the model will \
                     not see them; --chat-template plain shows them"
                ));
            });
        }
        template.render(conversation).map_err(refusal)
    }

    fn template(&self) -> Result<&ChatTemplate> {
        let compile =
            || ChatTemplate::new(&self.form.templates(self.tokenizer), self.date, self.tokenizer);
        self.template.get_or_init(compile).as_ref().map_err(refusal)
    }
}

fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!(
        "the chat template fails: {cause}; --chat-template takes another file, or `plain`"
    ))
}

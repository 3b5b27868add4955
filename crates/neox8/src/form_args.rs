//! The flags that say how records become prompts.

use clap::Args;
use neox_config::expand_home;
use neox_data::{Fields, PromptForm, Tokenizer};

use crate::output::Failure;

#[derive(Args)]
pub struct FormArgs {
    /// The field that holds the text, or two that hold a prompt and its completion [default: those
    /// of the run, or else by each record's shape].
    #[arg(long, alias = "field", value_name = "NAME[,NAME]")]
    pub fields: Option<String>,
    /// Build each prompt from its record's fields, as in "{{ subject }}\n{{ body }}". A run
    /// remembers it.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt_template: Option<String>,
    /// A Jinja file, `plain` for the built-in template, or `none` to join prompts and completions
    /// as they are. A run remembers it [default: the model's own].
    #[arg(long, value_name = "FILE|plain|none")]
    pub chat_template: Option<String>,
}

impl FormArgs {
    /// How to read records for a model of this `form`.
    pub fn fields(&self, form: PromptForm, tokenizer: &Tokenizer) -> Result<Fields, Failure> {
        let names =
            self.fields.as_deref().map(str::parse).transpose().map_err(blame("--fields"))?;
        let choice = self.chat_template.as_ref().map(|it| expand_home(it.as_ref())).transpose();
        let choice = choice.map_err(blame("--chat-template"))?;
        let form = form.with_chat(choice.as_deref(), tokenizer);
        let form = form.map_err(blame("--chat-template"))?;
        let form = form.with_prompt_template(self.prompt_template.as_deref());
        Ok(Fields { names: names.unwrap_or_default(), form, ..Fields::default() })
    }
}

fn blame<E: std::fmt::Display>(flag: &str) -> impl Fn(E) -> Failure {
    move |error| Failure::BadInput(format!("{flag}: {error}"))
}

//! From what a record or a user says to the text and tokens that a model is given.

mod chat_template;
mod form;
mod jinja;
mod prompt_template;
mod prompter;
mod python_json;
mod spans;
mod turns;

pub use form::{PromptForm, Style};
pub(crate) use prompt_template::PromptTemplate;
pub use prompter::{Prompter, Question};
pub use turns::Turn;
pub(crate) use turns::{Conversation, Example};

//! `--prompt-template`: a prompt that is built from a record's fields.

use std::fmt;
use std::sync::LazyLock;

use minijinja::Value;
use minijinja::value::Serde;
use regex::{Captures, Regex};

use super::jinja::Program;

/// A tag, which is matched so that nothing inside it is, or an escape that a shell passes on.
static TAG_OR_ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)\{\{.*?\}\}|\{%.*?%\}|\\[nt\\]").expect("the pattern is well formed")
});

pub(crate) struct PromptTemplate {
    source: String,
    program: Program,
    /// The fields that it reads; at least one.
    pub variables: Vec<String>,
}

impl PromptTemplate {
    pub(crate) fn new(source: &str) -> Result<Self, String> {
        let unescaped = TAG_OR_ESCAPE.replace_all(source, |found: &Captures| match &found[0] {
            r"\n" => "\n".to_owned(),
            r"\t" => "\t".to_owned(),
            r"\\" => r"\".to_owned(),
            tag => tag.to_owned(),
        });
        // Jinja drops one line end from the end of a template.
        let program = Program::compile(&format!("{unescaped}\n"), jiff::Zoned::now().date())
            .map_err(|cause| format!("the prompt template cannot be read: {cause}"))?;
        let variables = program.variables();
        if variables.is_empty() {
            return Err(format!(
                "the prompt template {source:?} names no field; write one in two pairs of braces, \
                 as in {{{{ question }}}}"
            ));
        }
        Ok(Self { source: source.to_owned(), program, variables })
    }

    /// The prompt, given the value of each variable. A null is empty text.
    pub(crate) fn render<'a>(
        &self,
        field: impl Fn(&str) -> Option<&'a serde_json::Value>,
    ) -> Result<String, String> {
        let value =
            |name| field(name).filter(|it| !it.is_null()).map_or("".into(), |it| Serde(it).into());
        let pairs = self.variables.iter().map(|name| -> (&str, Value) { (name, value(name)) });
        let prompt = self.program.render(Value::from_pairs(pairs));
        prompt.map_err(|cause| format!("the prompt template fails: {cause}"))
    }

    /// The prompt, with `text` for the template's only variable.
    pub(crate) fn around(&self, text: &str) -> Result<String, String> {
        if let [_] = self.variables[..] {
            let text = text.into();
            return self.render(|_| Some(&text));
        }
        Err(format!(
            "the prompt template needs the fields {:?}; give records that have them, or turn it \
             off with --prompt-template ''",
            self.variables
        ))
    }
}

/// Part of a cache key, so it has all that decides the prompts and nothing else.
impl fmt::Debug for PromptTemplate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.source.fmt(formatter)
    }
}

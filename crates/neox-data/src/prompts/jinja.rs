//! Jinja as transformers sets it up. A template is someone else's program, so it runs on a budget.

use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;

use super::python_json::{invalid, to_json};

const NAME: &str = "template";
const MAX_SOURCE_LEN: usize = 1 << 20;
/// A unit is an instruction or 64 bytes, so a rendering has about a second and 640 MB.
const FUEL: u64 = 10_000_000;

/// transformers' own tag, which marks the assistant's text and renders as its body.
static GENERATION_TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is well formed")
});

pub(super) struct Program(Environment<'static>);

impl Program {
    /// `strftime_now` tells the time at the start of `date`.
    pub(super) fn compile(source: &str, date: jiff::civil::Date) -> Result<Self, String> {
        if source.len() > MAX_SOURCE_LEN {
            return Err(format!("it is over {} MiB long", MAX_SOURCE_LEN >> 20));
        }
        let mut jinja = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        jinja.set_syntax(syntax.map_err(explain)?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_debug(false);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        jinja.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(invalid)
        });
        let source = GENERATION_TAG.replace_all(source, "${1}with${2}").into_owned();
        jinja.add_template_owned(NAME, source).map_err(explain)?;
        Ok(Self(jinja))
    }

    pub(super) fn render(&self, context: Value) -> Result<String, String> {
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(explain)
    }

    /// The names that it reads from its context, in alphabetical order.
    pub(super) fn variables(&self) -> Vec<String> {
        let all = self.0.templates().flat_map(|(_, it)| it.undeclared_variables(false));
        let is_function = |name: &String| self.0.globals().any(|(global, _)| global == name);
        let mut names: Vec<_> = all.filter(|name| !is_function(name)).collect();
        names.sort();
        names
    }
}

fn explain(error: Error) -> String {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it passes the limit on a template's time and memory".into(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    error.line().map_or(cause.clone(), |line| format!("{cause} (at its line {line})"))
}

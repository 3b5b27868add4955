//! What [`Fields`] means in one file, by the names that the file has.

use std::sync::Arc;

use super::conversation::{CONVERSATIONS, SYSTEM_PROMPTS};
use super::json::Object;
use super::shapes::{
    COMPLETION, INSTRUCTION, OTHER_TEXTS, OUTPUTS, PROMPT, PROMPT_PARTS, Pair, Reading, SIDES,
    TEXT, lacking,
};
use super::{Fields, Names, Side};
use crate::prompts::{Example, PromptTemplate};

/// What a conversation may have beside its turns.
const EXTRAS: [&str; 4] = [SYSTEM_PROMPTS[0], SYSTEM_PROMPTS[1], "tools", "chat_template_kwargs"];
/// Where a prompt template's answer is looked for, if the user names none.
const ANSWERS: [&str; 5] = [COMPLETION, OUTPUTS[0], OUTPUTS[1], "answer", "label"];

/// Its `Debug` text is part of a cache key.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    shape: Shape,
    template: Option<Arc<PromptTemplate>>,
    /// Names as the file spells them, each with the spelling that is looked for.
    respelt: Vec<(String, String)>,
    /// The names that the file must have, as they are looked for. The last is trained on.
    needed: Vec<String>,
}

#[derive(Clone, Debug, Default)]
enum Shape {
    /// Each record's own fields tell.
    #[default]
    Usual,
    One(String),
    Pair(Pair),
    /// It has no completion.
    Question(Pair),
    /// With the field of its prompt, if it has one.
    Preference(Option<String>, Side),
}

impl Fields {
    /// Every name that may be looked for in a record.
    pub(crate) fn wanted(&self) -> Vec<String> {
        let remembered = self.form.fields.as_deref().unwrap_or_default();
        let named = format!("{},{remembered}", self.names);
        let named = named.split(',').flat_map(|name| name.split('+').chain([name]));
        let template = self.form.prompt_template.as_deref().map(PromptTemplate::new);
        let variables = template.and_then(Result::ok).map(|it| it.variables).unwrap_or_default();
        let mut usual = vec![&PROMPT_PARTS[..], &EXTRAS, &SIDES];
        if self.names == Names::Usual {
            usual.extend([&[TEXT, PROMPT, COMPLETION][..], &OUTPUTS, &CONVERSATIONS]);
            usual.extend((!variables.is_empty()).then_some(&ANSWERS[..]));
        }
        let named = named.filter(|name| !name.is_empty()).map(str::to_owned);
        named.chain(variables).chain(usual.concat().into_iter().map(str::to_owned)).collect()
    }
}

impl Selection {
    /// Checks `fields` against the names `present` in a file's first record, so that a misspelt
    /// name is not a file of empty documents. Letter case counts only if that finds all.
    pub(super) fn new(fields: &Fields, present: &[String]) -> Result<Self, String> {
        let template = fields.form.prompt_template.as_deref().map(PromptTemplate::new);
        let template = template.transpose()?.map(Arc::new);
        let remembered = fields.form.fields.as_ref().and_then(|names| names.parse().ok());
        let remembered = remembered.filter(|_| fields.names == Names::Usual);
        let respelt = respellings(&fields.wanted(), present);
        let mut refusal = None;
        for names in remembered.iter().chain([&fields.names]) {
            // A prompt can stand in for a template's variable, so there a miss would not show.
            for respelt in [&respelt[..0], &respelt].into_iter().skip(template.iter().count()) {
                let mut selection = Self {
                    template: template.clone(),
                    respelt: respelt.to_vec(),
                    ..Self::default()
                };
                let seen: Vec<_> =
                    present.iter().map(|it| selection.as_wanted(it).into()).collect();
                (selection.shape, selection.needed) =
                    shape(fields, names, template.as_deref(), &seen);
                if fields.answers_are_optional && selection.needed.len() > 1 {
                    selection.needed.pop();
                }
                match selection.needed.iter().find(|name| !seen.contains(name)) {
                    Some(name) => refusal = Some(selection.refusal(name, &seen, present)),
                    None => return Ok(selection),
                }
            }
        }
        Err(refusal.unwrap_or_default())
    }

    fn refusal(&self, name: &String, seen: &[String], present: &[String]) -> String {
        if self.template.as_ref().is_some_and(|template| template.variables.contains(name)) {
            format!(
                "the prompt template names the field {name:?}, but there are only {present:?}; --prompt-template '' turns it off"
            )
        } else if matches!(self.shape, Shape::Usual) && SIDES.iter().all(|it| has(seen, it)) {
            "these records are preferences, with a chosen and a rejected answer; train on them with \
             --set train_impl=dpo, or take one answer with --fields prompt,chosen"
                .to_owned()
        } else {
            lacking(name, present.iter())
        }
    }

    /// The names that the file must have, as it spells them. The last is trained on.
    pub(crate) fn needed(&self) -> Vec<&str> {
        self.needed.iter().map(|name| self.as_spelt(name)).collect()
    }

    /// The parts of the prompt that are `present`, though the user did not name them.
    pub(super) fn unnamed_parts(&self, present: &[String]) -> Vec<&str> {
        let (Shape::Pair(pair) | Shape::Question(pair)) = &self.shape else { return Vec::new() };
        let parts = pair.parts.iter().filter(|part| !pair.named.contains(part));
        parts.map(|part| self.as_spelt(part)).filter(|part| has(present, part)).collect()
    }

    /// The other names that it may read, as the file would spell them.
    pub(super) fn fallbacks(&self) -> impl Iterator<Item = &str> {
        let usual = [&[TEXT, PROMPT, COMPLETION][..], &CONVERSATIONS, &PROMPT_PARTS, &OTHER_TEXTS];
        let own = match &self.shape {
            Shape::Usual => usual.concat(),
            Shape::One(_) => Vec::new(),
            Shape::Pair(pair) | Shape::Question(pair) => vec![&*pair.completion],
            Shape::Preference(prompt, _) => {
                PROMPT_PARTS.into_iter().chain(prompt.as_deref()).collect()
            }
        };
        let variables = self.template.iter().flat_map(|it| &it.variables).map(String::as_str);
        own.into_iter().chain(variables).chain(EXTRAS).map(|name| self.as_spelt(name))
    }

    /// Whether all that matters of the field `name` is whether it is empty.
    pub(super) fn only_looks_at(&self, name: &str) -> bool {
        let is_read = OUTPUTS.contains(&name) || PROMPT_PARTS.contains(&name);
        matches!(self.shape, Shape::Usual) && OTHER_TEXTS.contains(&name) && !is_read
    }

    /// The fields of a shape that the file has too, but that give way to its `text`.
    pub(super) fn passed_over(&self, present: &[String]) -> Option<String> {
        if !matches!(self.shape, Shape::Usual) || self.needed != [TEXT] {
            return None;
        }
        let output =
            OUTPUTS.into_iter().find(|name| has(present, name) && has(present, INSTRUCTION));
        let conversation = CONVERSATIONS.into_iter().find(|name| has(present, name));
        conversation.map(Into::into).or(output.map(|name| format!("{INSTRUCTION},{name}")))
    }

    pub(super) fn example(
        &self,
        object: Object,
        first_names: &[String],
    ) -> Result<Example, String> {
        let (object, respelt_names): (Object, Vec<_>) = match self.respelt.is_empty() {
            true => (object, Vec::new()),
            false => (
                object
                    .into_iter()
                    .map(|(name, value)| (self.as_wanted(&name).into(), value))
                    .collect(),
                first_names.iter().map(|name| self.as_wanted(name).to_owned()).collect(),
            ),
        };
        let first_names = if self.respelt.is_empty() { first_names } else { &respelt_names };
        let reading = Reading { object: &object, first_names, template: self.template.as_deref() };
        match &self.shape {
            Shape::Usual => reading.usual(),
            Shape::One(name) => reading.one(name),
            Shape::Pair(pair) => reading.pair(pair),
            Shape::Question(pair) => reading.question(pair),
            Shape::Preference(prompt, side) => reading.preference(prompt.as_deref(), *side),
        }
    }

    fn as_wanted<'a>(&'a self, name: &'a str) -> &'a str {
        self.respelt.iter().find(|(spelt, _)| spelt == name).map_or(name, |(_, wanted)| wanted)
    }

    fn as_spelt<'a>(&'a self, name: &'a str) -> &'a str {
        self.respelt.iter().find(|(_, wanted)| wanted == name).map_or(name, |(spelt, _)| spelt)
    }
}

/// Whether a file whose first record has the names `present` holds preferences and nothing else
/// that the usual fields would train on.
pub(super) fn is_preference(present: &[String]) -> bool {
    let has = |name: &str| present.iter().any(|other| is_alike(other, name));
    SIDES.into_iter().all(has) && !has(TEXT) && !has(COMPLETION)
}

/// What `names` mean in a file that has those `present`, and the names that it must then have.
fn shape(
    fields: &Fields,
    names: &Names,
    template: Option<&PromptTemplate>,
    present: &[String],
) -> (Shape, Vec<String>) {
    let first_of = |names: &[&'static str]| names.iter().copied().find(|name| has(present, name));
    let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>();
    let variables = template.map_or(&[][..], |template| &template.variables);
    let fills_template = template.is_some() && variables.iter().all(|name| present.contains(name));
    let templated = |completion: &str| {
        let pair = Pair {
            parts: Vec::new(),
            named: Vec::new(),
            completion: completion.into(),
            has_system_turn: false,
        };
        (Shape::Pair(pair), [variables, &[completion.into()]].concat())
    };
    if let Some(side) = fields.side {
        let usual =
            first_of(&[PROMPT, INSTRUCTION, "question", "input"]).or(first_of(&CONVERSATIONS));
        let prompt = if fills_template { Some("") } else { usual };
        let named = prompt.filter(|_| !fills_template).map(|it| Pair::new(it, "", present).named);
        let needed = [named.unwrap_or_default(), owned(&SIDES)].concat();
        return (Shape::Preference(prompt.map(Into::into), side), needed);
    }
    match names {
        Names::Prompted { completion, .. } if fills_template => templated(completion),
        Names::Prompted { prompt, completion } => {
            let pair = Pair::new(prompt, completion, present);
            let needed = [&pair.named[..], std::slice::from_ref(completion)].concat();
            (Shape::Pair(pair), needed)
        }
        // Of prompts alone, one name is the prompt's.
        Names::Text(name) if fields.answers_are_optional && !fills_template => {
            let pair = Pair::new(name, "", present);
            (Shape::Question(pair.clone()), [pair.named, vec![String::new()]].concat())
        }
        Names::Text(name) if template.is_some() => templated(name),
        Names::Text(name) => (Shape::One(name.clone()), vec![name.clone()]),
        Names::Usual if fills_template && !variables.iter().any(|name| name == TEXT) => {
            templated(first_of(&ANSWERS).unwrap_or(COMPLETION))
        }
        Names::Usual if fills_template && let Some(answer) = first_of(&ANSWERS) => {
            templated(answer)
        }
        Names::Usual => {
            let [text, prompt, completion] = [TEXT, PROMPT, COMPLETION].map(|it| has(present, it));
            let needed = match (first_of(&CONVERSATIONS), first_of(&[INSTRUCTION])) {
                _ if prompt && completion => owned(&[PROMPT, COMPLETION]),
                _ if text => owned(&[TEXT]),
                (_, Some(instruction)) if completion => owned(&[instruction, COMPLETION]),
                (Some(conversation), _) => owned(&[conversation]),
                (_, Some(instruction)) => {
                    owned(&[instruction, first_of(&OUTPUTS).unwrap_or(OUTPUTS[0])])
                }
                _ if prompt || completion => owned(&[PROMPT, COMPLETION]),
                _ if template.is_some() => variables.to_vec(),
                _ => owned(&[TEXT]),
            };
            (Shape::Usual, needed)
        }
    }
}

/// Each `wanted` name that the file has once, in another case or with spaces around it.
fn respellings(wanted: &[String], present: &[String]) -> Vec<(String, String)> {
    let mut all: Vec<(String, String)> = Vec::new();
    for (at, name) in wanted.iter().enumerate() {
        let alike: Vec<_> = present.iter().filter(|other| is_alike(other, name)).collect();
        if let [spelt] = alike[..]
            && spelt != name
            && !wanted[..at].iter().any(|earlier| is_alike(earlier, name))
        {
            all.push((spelt.clone(), name.clone()));
        }
    }
    all
}

/// A template's variable cannot have the space or the dash of a heading such as `Ticket text`.
pub(super) fn is_alike(a: &str, b: &str) -> bool {
    // Lazily, since every row of a table is compared with its header.
    fn folded(name: &str) -> impl Iterator<Item = char> {
        let letters = name.trim().chars().flat_map(char::to_lowercase);
        letters.map(|letter| if matches!(letter, ' ' | '-') { '_' } else { letter })
    }
    folded(a).eq(folded(b))
}

fn has(names: &[String], name: &str) -> bool {
    names.iter().any(|other| other == name)
}

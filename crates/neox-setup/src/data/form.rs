//! The form of a run's prompts: what it asks of its data, and what it records.

use neox_data::{Fields, Names, PromptForm, Style, Tokenizer};
use neox_store::Error;

use crate::Setup;
use crate::setup::blame;

pub(crate) fn names(Setup { config, run, .. }: &Setup) -> Result<Names, Error> {
    let names = run.data.fields.as_deref().map_or(Ok(Names::Usual), str::parse);
    names.map_err(blame(config, "data_fields"))
}

/// How the run reads records. One that resumes keeps its form, whatever its template's file holds.
pub(super) fn fields(setup: &Setup, tokenizer: &Tokenizer) -> Result<Fields, Error> {
    let Setup { config, run, resume, weights, .. } = setup;
    let names = names(setup)?;
    let asked = |from: PromptForm| {
        let choice = run.data.chat_template.as_deref();
        let form = from.with_chat(choice, tokenizer).map_err(blame(config, "chat_template"))?;
        Ok::<_, Error>(form.with_prompt_template(run.data.prompt_template.as_deref()))
    };
    let Some(checkpoint) = resume else {
        let base = weights.as_ref().map(|base| base.prompt_form(tokenizer).inherited(tokenizer));
        return Ok(Fields { names, form: asked(base.unwrap_or_default())?, ..Fields::default() });
    };
    let form = checkpoint.description().prompt_form(tokenizer);
    let (then, now) = (checkpoint.config()?, config.to_json());
    let is_new = |key: &&str| config.is_set(key) && then[key] != now[key];
    if let Some(key) = ["chat_template", "prompt_template"].into_iter().find(is_new)
        && asked(form.clone())? != form
    {
        let problem = format!(
            "{} was trained on prompts in another form; leave this out to resume it, or give \
             another --out",
            checkpoint.folder.display()
        );
        return Err(Error::input(config.origin(key), problem));
    }
    Ok(Fields { names, form, ..Fields::default() })
}

/// What the run records, having `asked` for one form, and `found` these in its training corpora.
pub(super) fn recorded<'a>(
    setup: &Setup,
    asked: &PromptForm,
    found: impl Iterator<Item = &'a PromptForm>,
    tokenizer: &Tokenizer,
) -> Result<Option<PromptForm>, Error> {
    let (config, found) = (&setup.config, Vec::from_iter(found));
    let has = |style| found.iter().any(|form| form.style == Some(style));
    if has(Style::Chat) && has(Style::Joined) {
        let problem = "some of these have conversations, and others prompts that are joined to \
                       their completions; put all in one form with --chat-template plain";
        return Err(Error::input(config.origin("train_data_paths"), problem));
    }
    let templated = found.iter().find(|form| form.prompt_template.is_some());
    if config.is_set("prompt_template") && asked.prompt_template.is_some() && templated.is_none() {
        let problem = "no record has a prompt for it to build; name the field of the completion \
                       with --fields";
        return Err(Error::input(config.origin("prompt_template"), problem));
    }
    let unprompted = match &setup.resume {
        Some(checkpoint) => checkpoint.description().prompt_form.clone(),
        None => (tokenizer.has_chat_template() || asked.style.is_some()).then(|| asked.clone()),
    };
    Ok(templated.or(found.first()).map(|&form| form.clone()).or(unprompted))
}

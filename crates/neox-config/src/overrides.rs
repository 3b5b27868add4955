//! The command line's changes to the merged files. Each becomes ordinary keys.

use std::path::Path;

use serde_json::Value;

use crate::config::Source;
use crate::{Config, Error, Sources, Tokenizer, keys, paths, yaml};

const OUT: Source = Source::Flag("--out");

pub(crate) fn apply(config: &mut Config, sources: &Sources) -> Result<(), Error> {
    if !sources.data.is_empty() {
        for key in keys::data_lists() {
            config.unset(key);
        }
        let source = Source::Flag("--data");
        let paths = sources.data.iter().map(|path| path_value("data_path", path, &source));
        config.set("data_path", paths.collect::<Result<_, _>>()?, &source)?;
    }
    if let Some(fields) = &sources.fields {
        config.set("data_fields", fields.as_str().into(), &Source::Flag("--fields"))?;
    }
    if let Some(tokenizer) = &sources.tokenizer {
        set_tokenizer(config, &Tokenizer::from_arg(tokenizer), &Source::Flag("--tokenizer"))?;
    }
    let is_run_folder = config.get("load") == config.get("save");
    let named_load = config.get("load").cloned().zip(config.source("load").cloned());
    if let Some(out) = &sources.out {
        for key in ["save", "load", "log_dir", "tensorboard_dir"] {
            set_path(config, key, out, &OUT)?;
        }
    }
    sources.set.iter().try_for_each(|assignment| assign(config, assignment))?;
    match named_load {
        Some((load, source)) if sources.from.is_none() => {
            keep_base(config, load, &source, is_run_folder)
        }
        _ => Ok(()),
    }
}

/// With `finetune`, the files' `load` is the model to start from, which `--out` must not hide.
///
/// Upstream's own files name no model there, but a placeholder or the folder of a run to come.
fn keep_base(
    config: &mut Config,
    load: Value,
    source: &Source,
    is_run_folder: bool,
) -> Result<(), Error> {
    if !config.is_on("finetune") || config.source("load") != Some(&OUT) {
        return Ok(());
    }
    match load.as_str() {
        Some(path)
            if (is_run_folder || path.starts_with("/path/to/"))
                && paths::from_value(&load).is_ok_and(|folder| !folder.exists()) =>
        {
            let origin = source.describe("load");
            config.add_note(format!("--out replaces {origin}, as {path} does not exist"));
            Ok(())
        }
        _ => config.set("load", load, source),
    }
}

fn set_path(config: &mut Config, key: &str, path: &Path, source: &Source) -> Result<(), Error> {
    config.set(key, path_value(key, path, source)?, source)
}

/// Checkpoints store the config as JSON, which holds only Unicode.
fn path_value(key: &str, path: &Path, source: &Source) -> Result<Value, Error> {
    let not_utf8 = || source.error(key, format!("{} is not a UTF-8 path", path.display()));
    path.to_str().map(Value::from).ok_or_else(not_utf8)
}

pub(crate) fn set_tokenizer(
    config: &mut Config,
    tokenizer: &Tokenizer,
    source: &Source,
) -> Result<(), Error> {
    let (kind, files) = tokenizer.to_upstream();
    config.set("tokenizer_type", kind.into(), source)?;
    for (key, file) in ["vocab_file", "merge_file"].into_iter().zip(files) {
        config.unset(key);
        if let Some(file) = file {
            set_path(config, key, file, source)?;
        }
    }
    Ok(())
}

pub(crate) fn assign(config: &mut Config, assignment: &str) -> Result<(), Error> {
    let place = format!("--set {}", yaml::shorten(assignment, 2 * keys::MAX_LEN));
    let Some((key, text)) = assignment
        .split_once('=')
        .map(|(key, text)| (key.trim(), text.trim()))
        .filter(|(key, text)| !text.is_empty() && !key.split('.').any(str::is_empty))
    else {
        let problem = "expected KEY=VALUE, or KEY=null to unset a key".to_owned();
        return Err(Error::Syntax { place, problem });
    };
    // As in files, only a top-level name may be dashed.
    let (top, nested) = key.split_at(key.find('.').unwrap_or(key.len()));
    let key = top.replace('-', "_") + nested;

    let value = yaml::parse_value(&place, text, key.split('.').count())?;
    if loses_a_comment(text, &value) {
        let problem = "YAML takes the text from `#` for a comment; put the value in quotes, \
                       as in --set \"save='run #2'\"";
        return Err(Error::Syntax { place, problem: problem.to_owned() });
    }
    // Unsetting an unknown key that a file holds is how such a file is made usable.
    if value.is_null() && config.unset(&key) {
        return Ok(());
    }
    if keys::status(&key).is_none() && !keys::is_inside_open_block(&key) {
        return Err(Source::Set.error(&key, keys::unknown(&key)));
    }
    match value {
        Value::Null => Ok(()),
        value => config.set(&key, value, &Source::Set),
    }
}

/// Nobody writes a comment in an argument, so there a `#` was meant as part of the text.
fn loses_a_comment(text: &str, value: &Value) -> bool {
    let rest = text.strip_prefix(value.as_str().unwrap_or_default());
    rest.is_some_and(|rest| rest.trim_start().starts_with('#'))
}

//! What transformers keeps beside a `tokenizer.json`. None of it changes how text is encoded.

use std::path::Path;

use serde_json::{Map, Value};

use crate::{Error, Result, text};

const ROLES: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];
const TEMPLATE: &str = "chat_template";

/// A tokenizer's special tokens by role, and its chat template, under transformers' keys.
pub type Conventions = Map<String, Value>;

/// The files beside a `tokenizer.json` that hold its [`Conventions`].
pub const CONVENTION_FILES: [&str; 2] = ["tokenizer_config.json", "chat_template.jinja"];

/// Those of the `tokenizer.json` at `path`, less any token that `is_known` denies.
pub(super) fn beside(path: &Path, is_known: impl Fn(&str) -> bool) -> Result<Conventions> {
    let mut conventions = Conventions::new();
    // Under another name it is no part of a model's folder.
    if path.file_name().is_none_or(|name| name != "tokenizer.json") {
        return Ok(conventions);
    }
    let [config, template] = CONVENTION_FILES.map(|name| path.with_file_name(name));
    if config.is_file() {
        let all: Value = serde_json::from_str(&text::read_to_string(&config)?)
            .map_err(|error| Error::file(&config, format!("this is not JSON: {error}")))?;
        for role in ROLES {
            // Older files spell a token as an object.
            let token = all[role].as_str().or(all[role]["content"].as_str());
            conventions.extend(
                token.filter(|token| is_known(token)).map(|token| (role.into(), token.into())),
            );
        }
        conventions.extend(
            all.get(TEMPLATE)
                .filter(|found| !found.is_null())
                .map(|found| (TEMPLATE.into(), found.clone())),
        );
    }
    if template.is_file() {
        conventions.insert(TEMPLATE.into(), text::read_to_string(&template)?.into());
    }
    Ok(conventions)
}

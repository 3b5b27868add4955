//! Paths as people type them.

use std::env;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::yaml::quote;

/// `path` with the home folder in place of a leading `~`.
///
/// A shell does this for none of `--out=~/run`, `--set save=~/run` and a path in a file. `~name/`
/// is refused unless a folder is called that, as a run would otherwise create one.
pub fn expand_home(path: &Path) -> io::Result<PathBuf> {
    if let Ok(rest) = path.strip_prefix("~") {
        let home = env::home_dir().ok_or_else(|| io::Error::other("there is no home folder"))?;
        return Ok(home.components().chain(rest.components()).collect());
    }
    match path.iter().take(2).collect::<Vec<_>>()[..] {
        [first, _] if first.as_encoded_bytes().starts_with(b"~") && !Path::new(first).exists() => {
            Err(io::Error::other(format!(
                "only `~` alone stands for a home folder, and not `{}`; write the whole path",
                first.display()
            )))
        }
        _ => Ok(path.to_owned()),
    }
}

/// The path that a key holds, or what is wrong with it.
pub(crate) fn from_value(value: &Value) -> Result<PathBuf, String> {
    match value.as_str() {
        None | Some("") => Err(format!("expected a path, found {}", quote(value))),
        // In "C:\new\table", YAML reads a newline and a tab.
        Some(text) if text.contains(char::is_control) => Err(format!(
            "{} holds a control character; put a path with backslashes in single quotes",
            quote(value)
        )),
        Some(text) => expand_home(Path::new(text)).map_err(|cause| cause.to_string()),
    }
}

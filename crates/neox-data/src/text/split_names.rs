//! The splits that a folder's files are named for.

use std::path::{Path, PathBuf};

use super::extension;
use super::source::extensions;
use crate::Split;

/// Words that say nothing of what a file holds, as in `test-00000-of-00002` and `test_set`.
const FILLERS: [&str; 7] = ["of", "set", "data", "dataset", "split", "part", "shard"];

/// Where in a name the word for a split stands, from the least telling place to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Inside,
    First,
    Last,
    Alone,
}

/// The split of each of the data `files` in `folder`, or `None` if its name gives none.
///
/// Names are believed more readily of records than of prose: `dev-notes.txt` and `testing.md` are
/// titles, unless the files beside them are named for splits too.
pub(super) fn splits(folder: &Path, files: &[PathBuf]) -> Vec<Option<Split>> {
    let paths = || files.iter().map(|file| file.strip_prefix(folder).unwrap_or(file));
    let named: Vec<_> = paths().map(in_path).collect();
    let has_train_folder = paths().flatten().any(|name| name.eq_ignore_ascii_case("train"));
    let has_train = named.iter().flatten().any(|(_, split)| *split == Split::Train);
    let are_all_named = has_train && named.iter().all(Option::is_some);
    let are_most_named = has_train && 2 * named.iter().flatten().count() >= named.len();
    let believed = |(file, named): (&PathBuf, Option<(Place, Split)>)| {
        let (place, split) = named?;
        let is_believed = match extension(file).as_str() {
            "md" => place == Place::Alone && has_train_folder,
            "txt" => place == Place::Alone || (are_most_named && place == Place::Last),
            _ => has_train || place > Place::Inside,
        };
        (are_all_named || is_believed).then_some(split)
    };
    files.iter().zip(named).map(believed).collect()
}

/// The innermost name in `path` that is a split's alone, or else the innermost that has one.
fn in_path(path: &Path) -> Option<(Place, Split)> {
    let mut names: Vec<_> = path.iter().map(|name| words(&name.to_string_lossy())).collect();
    let format = extensions(path).pop()?;
    let file = names.last_mut()?;
    file.truncate(file.iter().rposition(|word| *word == format)?);
    names.into_iter().filter_map(in_name).max_by_key(|(place, _)| *place == Place::Alone)
}

/// The last of `words` that names a split.
fn in_name(mut words: Vec<String>) -> Option<(Place, Split)> {
    words.retain(|word| !FILLERS.contains(&word.as_str()));
    let (at, split) =
        words.iter().enumerate().rev().find_map(|(at, word)| Some((at, of_word(word)?)))?;
    let place = match (at == 0, at + 1 == words.len()) {
        (true, true) => Place::Alone,
        (false, true) => Place::Last,
        (true, false) => Place::First,
        (false, false) => Place::Inside,
    };
    Some((place, split))
}

fn of_word(word: &str) -> Option<Split> {
    match FILLERS.iter().find_map(|filler| word.strip_suffix(filler)).unwrap_or(word) {
        "train" | "training" => Some(Split::Train),
        "validation" | "valid" | "val" | "dev" | "eval" | "evaluation" => Some(Split::Validation),
        "test" | "testing" | "devtest" | "heldout" | "holdout" => Some(Split::Test),
        _ => None,
    }
}

/// The runs of letters in `name`, in lower case. A capital after a small letter starts a new one.
pub(super) fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), ' ');
    for character in name.chars() {
        if character.is_uppercase() && previous.is_lowercase() {
            spaced.push(' ');
        }
        spaced.push(if character.is_alphabetic() { character } else { ' ' });
        previous = character;
    }
    let spaced =
        spaced.to_lowercase().replace("held out", "heldout").replace("hold out", "holdout");
    spaced.split_whitespace().map(str::to_owned).collect()
}

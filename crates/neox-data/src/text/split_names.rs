//! The splits that a folder's files are named for.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::extension;
use super::source::extensions;
use crate::{Error, Result, Split};

/// Words that say nothing of what a file holds, as in `test-00000-of-00002` and `test_set`.
const FILLERS: [&str; 7] = ["of", "set", "data", "dataset", "split", "part", "shard"];
/// Names of splits that are as often part of a topic, as in `dog_training`.
const EVERYDAY_WORDS: [&str; 3] = ["training", "testing", "evaluation"];

/// Where in a name the word for a split stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Inside,
    First,
    Last,
    Alone,
}

/// A file's or a folder's name that has a word for a split.
#[derive(Clone)]
struct Name {
    place: Place,
    split: Split,
    is_everyday: bool,
    /// Its other words, which the splits of one data set share.
    stem: Vec<String>,
}

/// The split of each of the data `files` in `folder`, or `None` if its name gives none.
///
/// Names are believed more readily of records than of prose: `dev-notes.txt` and `testing.md` are
/// titles, unless the files beside them are named for splits too. Records whose name may be either
/// are refused, since one guess trains on held-out data and the other loses a topic.
pub(super) fn splits(folder: &Path, files: &[PathBuf]) -> Result<Vec<Option<Split>>> {
    let paths: Vec<_> =
        files.iter().map(|file| file.strip_prefix(folder).unwrap_or(file)).collect();
    let by_folder: Vec<_> = paths.iter().map(|path| of_folder(path)).collect();
    let has_train_folder = by_folder.iter().flatten().any(|name| name.split == Split::Train);
    // `training_data/dev.jsonl` is validation, but beside a `test/`, `train/dev.jsonl` is not.
    let folders_decide = by_folder.iter().flatten().any(|name| name.split != Split::Train);
    let name = |(path, by_folder): (&&Path, Option<Name>)| {
        by_folder.filter(|_| folders_decide).or_else(|| in_path(path))
    };
    let named: Vec<_> = paths.iter().zip(by_folder).map(name).collect();

    let has_train = named.iter().flatten().any(|name| name.split == Split::Train);
    let are_all_named = has_train && named.iter().all(Option::is_some);
    let are_most_named = has_train && 2 * named.iter().flatten().count() >= named.len();
    let mut splits_of_stem: HashMap<_, HashSet<_>> = HashMap::new();
    for (path, name) in paths.iter().zip(&named) {
        let stem = name.as_ref().map_or_else(|| names(path).pop(), |name| Some(name.stem.clone()));
        splits_of_stem.entry(stem).or_default().insert(name.as_ref().map(|name| name.split));
    }
    let believed = |(file, name): (&PathBuf, &Option<Name>)| {
        let Some(&Name { place, split, is_everyday, ref stem }) = name.as_ref() else {
            return Ok(None);
        };
        let is_believed = match extension(file).as_str() {
            _ if are_all_named => true,
            "md" => place == Place::Alone && has_train_folder,
            "txt" => place == Place::Alone || (are_most_named && place == Place::Last),
            _ if place == Place::Alone || splits_of_stem[&Some(stem.clone())].len() > 1 => true,
            _ if is_everyday
                || place == Place::Inside && !has_train
                || splits_of_stem.len() == 1 =>
            {
                false
            }
            _ if split == Split::Train => true,
            _ => {
                let cause = format!(
                    "by its name, this may be the {split} split or one more topic; name the files \
                     to train on, or move held-out ones into a folder `validation` or `test`"
                );
                return Err(Error::file(file, cause));
            }
        };
        Ok(is_believed.then_some(split))
    };
    files.iter().zip(&named).map(believed).collect()
}

/// The telling words of each name in `path`, less the file's extensions.
fn names(path: &Path) -> Vec<Vec<String>> {
    let mut names: Vec<_> = path.iter().map(|name| words(&name.to_string_lossy())).collect();
    if let Some((format, file)) = extensions(path).pop().zip(names.last_mut()) {
        file.truncate(file.iter().rposition(|word| *word == format).unwrap_or(file.len()));
    }
    names.iter_mut().for_each(|name| name.retain(|word| !FILLERS.contains(&word.as_str())));
    names
}

/// The innermost folder of `path` that is called a split and nothing else.
fn of_folder(path: &Path) -> Option<Name> {
    let folders = names(path).into_iter().rev().skip(1);
    folders.filter_map(in_name).find(|name| name.place == Place::Alone)
}

/// The innermost name in `path` that is a split's alone, or else the innermost that has one.
fn in_path(path: &Path) -> Option<Name> {
    names(path).into_iter().filter_map(in_name).max_by_key(|name| name.place == Place::Alone)
}

/// By the last of `words` that names a split.
fn in_name(mut words: Vec<String>) -> Option<Name> {
    let (at, split) =
        words.iter().enumerate().rev().find_map(|(at, word)| Some((at, of_word(word)?)))?;
    let place = match (at == 0, at + 1 == words.len()) {
        (true, true) => Place::Alone,
        (false, true) => Place::Last,
        (true, false) => Place::First,
        (false, false) => Place::Inside,
    };
    let is_everyday = EVERYDAY_WORDS.contains(&words.remove(at).as_str());
    Some(Name { place, split, is_everyday, stem: words })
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

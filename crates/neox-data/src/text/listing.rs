//! The files that a user's paths stand for, by split.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::opened::Opened;
use super::selection::is_preference;
use super::source::{Format, Source, TABLES, extension};
use super::{Fields, Names, Side, folder, split_names};
use crate::files::names;
use crate::progress::note;
use crate::prompts::PromptTemplate;
use crate::{Error, Result, Split};

/// Files and folders, with each folder's data files in its place.
#[derive(Debug)]
pub(crate) struct Listing {
    inputs: Vec<Input>,
    fields: Fields,
}

/// One path of the user's.
#[derive(Clone, Debug)]
struct Input {
    path: PathBuf,
    /// Training has those that are named for no split, and a file that is named directly.
    files: Vec<(PathBuf, Split)>,
}

impl Listing {
    /// A line on stderr names the files of a folder that are no data, except hidden ones.
    pub(crate) fn new(paths: &[PathBuf], fields: &Fields) -> Result<Self> {
        if paths.is_empty() {
            return Err(Error::Invalid("there is no input file".to_owned()));
        }
        let template = fields.form.prompt_template.as_deref().map(PromptTemplate::new);
        template.transpose().map_err(Error::Invalid)?;
        let inputs = paths.iter().map(|path| Input::list(path, fields)).collect::<Result<_>>()?;
        Ok(Self { inputs, fields: fields.clone() })
    }

    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        self.inputs.iter().map(|input| input.path.clone()).collect()
    }

    /// The size of all files. One that cannot be measured fails when it is read.
    pub(crate) fn bytes(&self) -> u64 {
        let files = self.inputs.iter().flat_map(|input| &input.files);
        files.filter_map(|(file, _)| Opened::open(file).ok()).map(|file| file.len).sum()
    }

    /// A file that a folder has given from its inner folder `inner`, which is canonical.
    pub(crate) fn file_within(&self, inner: &Path) -> Option<&Path> {
        self.inputs.iter().find_map(|input| {
            let rest = inner.strip_prefix(input.path.canonicalize().ok()?).ok()?;
            let inner = (rest != Path::new("")).then(|| input.path.join(rest))?;
            input.files.iter().map(|(file, _)| &**file).find(|file| file.starts_with(&inner))
        })
    }

    pub(crate) fn has(&self, split: Split) -> bool {
        self.inputs.iter().any(|input| input.has(split))
    }

    pub(crate) fn fields(&self) -> &Fields {
        &self.fields
    }

    /// The same files, to be read with other `fields`.
    pub(crate) fn with_fields(&self, fields: Fields) -> Self {
        Self { inputs: self.inputs.clone(), fields }
    }

    /// A file that was named itself stays, and so does a folder that is itself among `others`.
    pub(crate) fn leave_out(&mut self, others: &[PathBuf]) {
        let others: Vec<_> = others.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let is_among = |path: &Path| {
            path.canonicalize().is_ok_and(|path| others.iter().any(|other| path.starts_with(other)))
        };
        for input in self.inputs.iter_mut().filter(|input| !is_among(&input.path)) {
            input.files.retain(|(file, _)| !is_among(file));
        }
    }

    /// Whether the first file holds preferences, and no fields were named to read it otherwise.
    pub(crate) fn has_preferences(&self) -> bool {
        let fields = Fields { side: Some(Side::Chosen), ..self.fields.clone() };
        let first = self.inputs.iter().flat_map(|input| &input.files).next();
        let source = first.and_then(|(file, _)| Source::with_names(file, &fields).ok());
        fields.names == Names::Usual
            && source.is_some_and(|source| is_preference(&source.first_names))
    }

    /// The files of `split`, and of no other.
    pub(crate) fn sources(&self, split: Split) -> Result<Vec<Source>> {
        if !self.has(split) {
            let cause = format!(
                "every file is named for another split than {split}; \
                 to use one all the same, name the file itself"
            );
            return Err(Error::Invalid(format!("{}: {cause}", names(&self.paths()))));
        }
        self.inspect(|_| split)
    }

    /// The files to score for the held-out `split`. An input without it gives its other held-out
    /// split, or else all that it has.
    pub(crate) fn held_out(&self, split: Split) -> Result<Vec<Source>> {
        let choices = [split, Split::Validation, Split::Test];
        self.inspect(|input| choices.into_iter().find(|&it| input.has(it)).unwrap_or(Split::Train))
    }

    /// A line on stderr says which split is taken of a folder that has any held out.
    fn inspect(&self, split_of: impl Fn(&Input) -> Split) -> Result<Vec<Source>> {
        let mut sources = Vec::new();
        for input in &self.inputs {
            let split = split_of(input);
            let files = input.files_of(split);
            if !files.is_empty() && (input.has(Split::Validation) || input.has(Split::Test)) {
                let files = folder::list(&input.path, &files);
                note(format_args!("{}: the {split} split is {files}", input.path.display()));
            }
            for file in &files {
                let source = Source::inspect(file, &self.fields);
                sources.push(source.map_err(|error| input.explain(error, &files))?);
            }
        }
        self.describe(&sources);
        Ok(sources)
    }

    /// Says where the fields mean something else than their names alone.
    fn describe(&self, sources: &[Source]) {
        let first = self.inputs[0].path.display();
        if self.fields.names != Names::Usual && sources.iter().all(|it| it.format == Format::Plain)
        {
            note(format_args!("{first}: read as plain text, which has no fields"));
        }
        let parts: BTreeSet<_> =
            sources.iter().flat_map(|it| it.selection.unnamed_parts(&it.first_names)).collect();
        if !parts.is_empty() {
            let parts = Vec::from_iter(parts);
            note(format_args!("{first}: the prompt takes {parts:?} too, on a line of its own"));
        }
        if let Some(other) = sources.iter().find_map(|it| it.selection.passed_over(&it.first_names))
        {
            note(format_args!(
                "{first}: all of the field \"text\" counts; for the answers alone, give --fields {other}"
            ));
        }
    }
}

impl Input {
    fn list(path: &Path, fields: &Fields) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self { path: path.into(), files: vec![(path.into(), Split::Train)] });
        }
        let [mut data, mut others] = folder::data_files(path, fields)?;
        // A README beside `train.txt` is no part of it, and does not hide that all are named.
        let (papers, rest): (Vec<_>, Vec<_>) =
            data.iter().cloned().partition(|file| folder::is_paper(file));
        let mut splits = split_names::splits(path, &rest)?;
        let holds_out = splits.iter().flatten().any(|&split| split != Split::Train);
        if holds_out {
            data = rest;
            others.extend(papers);
        } else {
            splits = vec![None; data.len()];
        }

        // A collection of prose may merely have a text that is called `train`.
        let is_collection = data.iter().all(|file| folder::is_plain(file))
            && 2 * splits.iter().flatten().count() < splits.len();
        let is_divided = splits.contains(&Some(Split::Train)) && !is_collection;
        let unnamed = data.iter().zip(&splits).filter(|(_, split)| split.is_none());
        let unnamed: Vec<_> = unnamed.map(|(file, _)| file.clone()).collect();
        if is_divided && !unnamed.is_empty() {
            let cause = format!(
                "its files are named for splits, but for {}, which may be more to train on or the \
                 whole that they were cut from; move that into a folder `train` or away, or name \
                 the files to train on",
                folder::list(path, &unnamed)
            );
            return Err(Error::file(path, cause));
        }
        let splits = splits.into_iter().map(|split| split.unwrap_or(Split::Train));
        let files = data.into_iter().zip(splits).collect();
        if !others.is_empty() {
            let has_table = others.iter().any(|file| TABLES.contains(&extension(file).as_str()));
            let advice =
                if has_table { "; to read a table beside other data, name it" } else { "" };
            let others = folder::list(path, &others);
            note(format_args!("{}: not read as data: {others}{advice}", path.display()));
        }
        Ok(Self { path: path.into(), files })
    }

    fn has(&self, split: Split) -> bool {
        self.files.iter().any(|(_, own)| *own == split)
    }

    fn files_of(&self, split: Split) -> Vec<PathBuf> {
        self.files.iter().filter(|(_, own)| *own == split).map(|(file, _)| file.clone()).collect()
    }

    /// Among `files` of several kinds, one that cannot be read may not be meant as data.
    fn explain(&self, error: Error, files: &[PathBuf]) -> Error {
        let kinds: BTreeSet<_> = files.iter().map(|file| extension(file)).collect();
        if kinds.len() < 2 {
            return error;
        }
        let cause = format!(
            "this folder has .{} files; move those that are no data, or name the others: {error}",
            Vec::from_iter(kinds).join(" and .")
        );
        Error::file(&self.path, cause)
    }
}

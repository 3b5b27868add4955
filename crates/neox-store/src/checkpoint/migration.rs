//! Runs that began before examples were kept whole and apart. They keep their length and their
//! schedule, and go on with today's maths and tokens.

use std::path::{Path, PathBuf};

use neox_config::Tokenizer;
use neox_data::{Corpus, Fields, Split};

use super::description::whole;
use super::{Checkpoint, Migrated};
use crate::Error;

impl Checkpoint {
    /// `None` for a run that began under today's rules.
    pub fn migrated(&self) -> Result<Option<Migrated>, Error> {
        let saved = self.description();
        if !saved.predates_examples() {
            return Ok(saved.migrated);
        }
        let config = self.config()?;
        let epochs_and_steps = whole(&config["train_epochs"]).zip(saved.last_step(&config));
        let is_packed =
            config["pack_impl"].as_str().is_none_or(|it| it.eq_ignore_ascii_case("packed"));
        Ok(Some(Migrated {
            epochs_and_steps: epochs_and_steps.map(Into::into),
            idle_allow_chopped: config["allow_chopped"].as_bool().filter(|_| is_packed),
        }))
    }

    /// What its run made of files that today's rules refuse, so that it can go on with them. That
    /// is nothing if they have changed. A checkpoint has no record of test data.
    pub fn earlier_corpus(
        &self,
        (paths, fields, labels): (&[PathBuf], &Fields, Option<&Path>),
        split: Split,
    ) -> Option<Corpus> {
        let is_recorded = |corpus: &Corpus| self.description().has_corpus(&corpus.fingerprint());
        let mut earlier = self.earlier_corpora(paths, fields, labels).ok()?.into_iter();
        earlier.find(|corpus| split == Split::Test || is_recorded(corpus))
    }

    /// The corpora that these files may have given under the rules of its release.
    pub fn earlier_corpora(
        &self,
        paths: &[PathBuf],
        fields: &Fields,
        labels: Option<&Path>,
    ) -> Result<Vec<Corpus>, String> {
        let tokenizer = self.tokenizer().map_err(|error| error.to_string())?;
        let tokenizer = if let Tokenizer::Json(path) = &tokenizer { Some(&**path) } else { None };
        neox_data::earlier_corpora(paths, fields, labels, tokenizer, None)
            .map_err(|error| error.to_string())
    }
}

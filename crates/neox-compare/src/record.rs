//! `variant.json`: what a variant's folder holds, so that it is only ever continued by that run.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use neox_config::{Base, Config, dotted_keys};
use neox_metrics::METRICS;
use neox_report::{Outcome, read_json, replace_file};
use neox_store::{Needs, Pretrained};
use neox_train::Job;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;

/// Records of release 0.1.0 have the data under another name and in another form. Their runs'
/// checkpoints refuse other files.
const DATA: &str = "other data or another tokenizer";
const FILE: &str = "variant.json";
/// Keys that change no result. Data counts by its contents, and may move.
const FREE_KEYS: [&str; 15] = [
    "save",
    "load",
    "log_dir",
    "tensorboard_dir",
    "data_path",
    "vocab_file",
    "exit_interval",
    "log_interval",
    "logs_per_run",
    "checkpoint_factor",
    "checkpoint_scale",
    "checkpoint_seconds",
    "extra_save_iters",
    "keep_last_n_checkpoints",
    "no_save_optim",
];

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub identity: Identity,
    /// Once the variant has finished or diverged.
    pub outcome: Option<Outcome>,
}

/// All that a variant's results depend on, each under the words that a message names it by.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    keys: BTreeMap<String, Value>,
    inputs: BTreeMap<String, String>,
}

impl Record {
    /// The record in `folder`, if a run has begun there.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let record = read_json(&folder.join(FILE))?;
        let has_run = [METRICS, "latest"].iter().any(|file| folder.join(file).exists());
        if has_run && record.is_none() {
            return Err(Error::Input(format!(
                "{} holds a run that is not from a comparison; give another --out",
                folder.display()
            )));
        }
        Ok(record.filter(|_| has_run))
    }

    /// Whether its result is from a release whose validation scored other samples.
    pub fn has_earlier_result(&self) -> bool {
        self.outcome.is_some() && !self.identity.inputs.contains_key(DATA)
    }

    pub fn write(&self, folder: &Path) -> Result<(), Error> {
        Ok(replace_file(&folder.join(FILE), &format!("{:#}\n", serde_json::json!(self)))?)
    }
}

impl Identity {
    /// The part that is known before any data is opened.
    pub fn of_keys(config: &Config) -> Self {
        let mut keys = dotted_keys(&config.to_json());
        keys.retain(|key, _| !FREE_KEYS.contains(&key.as_str()));
        Self { keys, inputs: BTreeMap::new() }
    }

    pub fn with_inputs(self, job: &Job) -> Result<Self, Error> {
        let base = job.run().start.base.as_ref().filter(|base| {
            // `finetune` with the run's own folder as `load` names no other model.
            job.run().checkpoints.save.as_deref() != Some(Path::new(&base.name))
        });
        let inputs = [
            (DATA, job.prepared.data.whole_fingerprint()),
            ("another model to start from", base.map_or(Ok(String::new()), fingerprint)?),
            ("another device", job.prepared.choice.to_string()),
        ];
        Ok(Self { inputs: inputs.map(|(what, value)| (what.to_owned(), value)).into(), ..self })
    }

    /// The first thing that `earlier` had otherwise, in words. Inputs count where both know them.
    pub fn difference(&self, earlier: &Self) -> Option<String> {
        let mut keys = self.keys.keys().chain(earlier.keys.keys());
        if let Some(key) = keys.find(|&key| self.keys.get(key) != earlier.keys.get(key)) {
            let show = |of: &Self| of.keys.get(key).map_or("unset".to_owned(), Value::to_string);
            return Some(format!("`{key}` {}, which is now {}", show(earlier), show(self)));
        }
        let changed = |(what, now): &(&String, &String)| {
            earlier.inputs.get(*what).is_some_and(|then| then != *now)
        };
        self.inputs.iter().find(changed).map(|(what, _)| what.clone())
    }
}

/// A folder's model counts by its weights, which further training replaces; the hub's by its name.
fn fingerprint(base: &Base) -> Result<String, Error> {
    let model = Pretrained::open(base, Needs::Weights).map_err(neox_train::Error::from)?;
    let folder = Path::new(model.name());
    if !folder.is_dir() {
        return Ok(model.name().to_owned());
    }
    weights_checksum(folder)
        .map_err(|cause| Error::Input(format!("cannot read {}: {cause}", folder.display())))
}

fn weights_checksum(folder: &Path) -> io::Result<String> {
    let mut files: Vec<_> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    files.retain(|file| file.extension().is_some_and(|end| end == "safetensors" || end == "bin"));
    files.retain(|file| !file.ends_with("optimizer.safetensors"));
    files.sort();
    let mut checksum = crc32fast::Hasher::new();
    for file in files {
        let mut file = BufReader::with_capacity(1 << 20, File::open(file)?);
        while let read @ [_, ..] = file.fill_buf()? {
            checksum.update(read);
            let length = read.len();
            file.consume(length);
        }
    }
    Ok(format!("{:08x}", checksum.finalize()))
}

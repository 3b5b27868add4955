//! One variant, as a worker is told of it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use neox_config::{Config, Sources, dotted_keys};
use neox_setup::MemoryLimit;
use neox_train::{Job, World};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;

const PATIENCE: &str = "early_stopping_patience";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Task {
    pub name: String,
    /// The user's, with the variant's changes at the end of `set` and its folder as `out`.
    pub sources: Sources,
    pub device: String,
    /// The bytes that its plan must fit in, if not the device's.
    pub memory: Option<u64>,
}

impl Task {
    pub fn folder(&self) -> PathBuf {
        self.sources.out.clone().expect("a variant has a folder")
    }

    /// The config as the user gave it, but that a recipe's early stopping is off: variants are
    /// compared after the same steps.
    pub fn config(&self) -> Result<Config, Error> {
        let config = neox_setup::with_own_recipe(&Config::load(&self.sources)?);
        let mut config = config.map_err(neox_train::Error::from)?;
        if config.is_from_recipe(PATIENCE) {
            config = config.with_settings(&[format!("{PATIENCE}=null")])?;
        }
        let (keys, folder) = (config.to_json(), self.folder());
        // With `finetune`, `load` is the model to start from.
        let own = ["save", "log_dir", "tensorboard_dir", "load"].into_iter();
        let mut own = own.filter(|&key| key != "load" || !config.is_on("finetune"));
        match own.find(|&key| keys[key].as_str() != folder.to_str()) {
            Some(key) => Err(Error::Input(format!(
                "{}: each variant has its own folder under --out",
                config.origin(key)
            ))),
            None => Ok(config),
        }
    }

    /// Its keys, less its seed and its own folder.
    pub fn treatment(&self) -> Result<BTreeMap<String, Value>, Error> {
        let (mut keys, folder) = (dotted_keys(&self.config()?.to_json()), self.folder());
        keys.retain(|key, value| key != "seed" && value.as_str() != folder.to_str());
        Ok(keys)
    }

    /// The config of a run of `steps` steps, which times the phases of its last few for the report.
    /// On a GPU that slows a step, so it is not done to the median one.
    pub fn recording_config(&self, steps: u64) -> Result<Config, Error> {
        let (config, mut settings) = (self.config()?, Vec::new());
        if !config.is_on("profile") && !config.is_on("wall_clock_breakdown") {
            let first = steps + 1 - (steps / 5).clamp(1, 9);
            let (start, stop) =
                (format!("profile_step_start={first}"), format!("profile_step_stop={steps}"));
            settings.extend(["profile=true".to_owned(), start, stop]);
        }
        // Variants are short, and an interruption should cost little of one.
        for (key, value) in [("keep_last_n_checkpoints", 1), ("checkpoint_seconds", 10)] {
            settings.extend((!config.is_set(key)).then(|| format!("{key}={value}")));
        }
        Ok(config.with_settings(&settings)?)
    }

    pub fn prepare(&self, config: &Config) -> Result<Job, Error> {
        let limit = self.memory.map_or(MemoryLimit::Device, MemoryLimit::Bytes);
        let device = self.device.parse().map_err(Error::Input)?;
        neox_setup::refuse_pipes(config, "variants").map_err(neox_train::Error::from)?;
        let job = Job::prepare(&World::default(), config, device, limit)?;
        if job.prepared.data.valid.is_none() {
            let key = if job.run().steps.eval_batches == 0 { "eval_iters" } else { "split" };
            return Err(Error::Input(format!(
                "{}: this leaves no validation data, and it is validation losses that are compared",
                config.origin(key)
            )));
        }
        if job.run().steps.patience.is_some() {
            let origin = config.origin(PATIENCE);
            return Err(Error::Input(format!(
                "{origin}: variants are compared after the same steps; set it to 0"
            )));
        }
        Ok(job)
    }
}

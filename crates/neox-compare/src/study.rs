//! A comparison from its flags to its results.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::Command;

use neox_config::{Config, Sources};
use neox_device::DeviceChoice;
use neox_report::{Comparison, Metrics, Outcome, Status};
use neox_setup::MemoryLimit;

use crate::protocol::{Checked, Request, ask};
use crate::record::Record;
use crate::task::Task;
use crate::usage::Usage;
use crate::{Error, Sweep, Variant, variant};

const DEFAULT_FOLDER: &str = "runs/compare";
const LOCK: &str = "comparison.lock";

/// The variants of one config, each with a run folder inside the comparison's.
pub struct Study {
    /// The comparison's folder.
    pub folder: PathBuf,
    variants: Vec<Variant>,
    /// How many of those there are for each seed.
    round: usize,
    tasks: Vec<Task>,
}

impl Study {
    /// A comparison of `variants`, and of every combination of the values of `sweeps`. The first
    /// is the baseline. With neither, it is one of FP32, FP16 and FP16 with 8-bit state, and of
    /// that with INT8 products if the config has them. Each is trained with so many `seeds`,
    /// which count up from the config's.
    ///
    /// `sources.out` is the comparison's folder, or else `runs/compare` is. Each variant's memory
    /// plan is held against `limit`.
    pub fn new(
        sources: &Sources,
        variants: &[Variant],
        sweeps: &[Sweep],
        seeds: u32,
        device: DeviceChoice,
        limit: MemoryLimit,
    ) -> Result<Self, Error> {
        let config = Config::load(sources)?;
        let first_seed = config.seed()?;
        // This opens the model, and only the usual variants depend on it.
        let takes_bf16 = variants.is_empty()
            && sweeps.is_empty()
            && neox_setup::takes_bf16(&config, device.built_in());
        let config = config.to_json();
        let variants = variant::list(variants, sweeps, &config, takes_bf16)?;
        let (round, variants) =
            (variants.len(), variant::with_seeds(&variants, first_seed, seeds)?);
        let folder = sources.out.clone().unwrap_or(DEFAULT_FOLDER.into());
        let memory = match limit {
            MemoryLimit::Bytes(bytes) => Some(bytes),
            MemoryLimit::Unlimited => Some(u64::MAX),
            MemoryLimit::Device => None,
        };
        let task = |(variant, own): (&Variant, String)| {
            let mut sources = Sources { out: Some(folder.join(own)), ..sources.clone() };
            sources.set.extend(variant.assignments(&config));
            Task { name: variant.name.clone(), sources, device: device.to_string(), memory }
        };
        let tasks = variants.iter().zip(variant::folders(&variants)).map(task).collect();
        Ok(Self { folder, variants, round, tasks })
    }

    /// Checks all variants, then trains in turn those that have steps left. One that diverges or
    /// fails does not stop the others. `comparison.json` is up to date after each.
    ///
    /// `worker` makes a command that calls [`serve`](crate::serve). `note` gets lines for the user.
    pub fn run(&self, worker: impl Fn() -> Command, note: fn(&str)) -> Result<Comparison, Error> {
        let checks = self.check(worker())?;
        let _lock = self.lock()?;
        let mut outcomes = Vec::new();
        for (place, (variant, checked)) in self.variants.iter().zip(&checks).enumerate() {
            let name = variant.title(&checked.label);
            let caveat = checked.caveat.iter().filter(|_| variant.repeat.is_none());
            caveat.for_each(|caveat| note(&format!("`{name}` {caveat}")));
            let mut outcome = on_record(name, &self.tasks[place], checked)?;
            outcome.baseline = place - place % self.round;
            outcomes.push(outcome);
        }
        let publish = |outcomes: &[Outcome]| {
            let comparison = Comparison::new(checks[0].device.clone(), outcomes.to_vec());
            comparison.write(&self.folder).map(|()| comparison)
        };
        let mut comparison = publish(&outcomes)?;
        for (place, (task, checked)) in self.tasks.iter().zip(&checks).enumerate() {
            let heading = format!("[{}/{}] {}", place + 1, checks.len(), outcomes[place].name);
            if outcomes[place].status == Status::Unfinished {
                note(&heading);
                train(worker(), task, checked, &mut outcomes[place])?;
                outcomes[place].problem.iter().for_each(|problem| note(problem));
                comparison = publish(&outcomes)?;
            } else {
                note(&format!("{heading}: its result is on record"));
            }
        }
        Ok(comparison)
    }

    /// The check makes folders, to know that it can. A refused comparison leaves none behind.
    fn check(&self, worker: Command) -> Result<Vec<Checked>, Error> {
        let own = self.tasks.iter().map(Task::folder);
        let above = self.folder.ancestors().map(Path::to_owned);
        let new: Vec<_> = own.chain(above).filter(|folder| !folder.exists()).collect();
        ask(worker, &Request::Check(self.tasks.clone())).inspect_err(|_| {
            for folder in &new {
                let _ = fs::remove_file(folder.join(neox_store::LOCK_FILE));
                let _ = fs::remove_dir(folder);
            }
        })
    }

    /// The system lets go of the lock when this process ends, however it does.
    fn lock(&self) -> Result<File, Error> {
        let path = self.folder.join(LOCK);
        let refuse =
            |cause| Error::Input(format!("--out: cannot lock {}: {cause}", path.display()));
        let file = File::create(&path).map_err(refuse)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::Input(format!(
                "--out: another comparison is running in {}",
                self.folder.display()
            ))),
            // Some cluster file systems have no locks, and are no worse for a comparison.
            Err(TryLockError::Error(_)) | Ok(()) => Ok(file),
        }
    }
}

/// The variant's result, if its folder has that.
fn on_record(name: String, task: &Task, checked: &Checked) -> Result<Outcome, Error> {
    let record = Record::read(&task.folder())?.filter(|it| it.identity == checked.identity);
    let mut outcome = record.and_then(|record| record.outcome).unwrap_or_default();
    (outcome.name, outcome.seed, outcome.group) = (name, Some(checked.seed), checked.group);
    outcome.folder = task.folder().file_name().unwrap_or_default().display().to_string();
    Ok(outcome)
}

fn train(
    worker: Command,
    task: &Task,
    checked: &Checked,
    outcome: &mut Outcome,
) -> Result<(), Error> {
    let on_device = Box::new(Task { device: checked.device.clone(), ..task.clone() });
    let ended = ask(worker, &Request::Train(on_device, checked.clone()));
    let folder = task.folder();
    let (metrics, usage) = (Metrics::read(&folder)?, Usage::read(&folder)?);
    (outcome.status, outcome.problem) = match ended {
        Ok(None) if metrics.steps_done() < checked.steps => (Status::Unfinished, None),
        Ok(None) => (Status::Finished, None),
        Ok(divergence) => (Status::Diverged, divergence),
        Err(error) => (Status::Failed, Some(error.to_string())),
    };
    (outcome.steps, outcome.skipped) = (metrics.steps_done(), metrics.skipped());
    outcome.valid_loss = metrics.valid_loss().filter(|_| outcome.status == Status::Finished);
    outcome.peak_bytes = metrics.peak_bytes();
    outcome.tokens_per_s = usage.tokens_per_s;
    outcome.gpu_utilisation = usage.gpu_utilisation;
    outcome.joules_per_token = usage.joules_per_token;
    if matches!(outcome.status, Status::Finished | Status::Diverged) {
        let (identity, outcome) = (checked.identity.clone(), Some(outcome.clone()));
        Record { identity, outcome }.write(&folder)?;
    }
    Ok(())
}

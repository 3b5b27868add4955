//! A run from its config to its trained model. All that can be checked is checked first.

use std::path::Path;
use std::sync::Arc;

use burn::tensor::Device;
use indicatif::HumanCount;
use neox_config::{Config, Precision, Run};
use neox_data::Tokenizer;

use crate::checkpoint::{self, Checkpoint, Description, Saver};
use crate::data::{Batches, RunData};

use crate::memory::{PeakMemory, check_fits};
use crate::metrics::Metrics;
use crate::optimizer;
use crate::profile::Profiler;
use crate::session::Session;
use crate::{DeviceChoice, Error, Event, Trainer, check_writable, learner, progress};

/// A run that has passed its checks, with its data open and its model not yet built.
pub struct Job {
    run: Run,
    data: RunData,
    description: Description,
    config_json: serde_json::Value,
    choice: DeviceChoice,
    device: Device,
    resume: Option<Checkpoint>,
    notes: Vec<String>,
}

/// What a run leaves in memory.
pub struct Trained {
    /// The model and optimizer after the last step.
    pub trainer: Trainer,
    /// The tokenizer of its data.
    pub tokenizer: Tokenizer,
}

impl Job {
    /// Checks the config, the device, the folders, the data and the checkpoint to resume from.
    pub fn prepare(config: &Config, device: DeviceChoice) -> Result<Self, Error> {
        let mut run = config.run()?;
        let (choice, device) = device.open()?;
        let settings = optimizer::config(&run);
        let per_parameter = settings
            .bytes_per_parameter()
            .map_err(|error| Error::input(config.origin("optimizer"), error))?;
        if !settings.precision.runs_on(&device) {
            return Err(lacks_precision(config, run.precision, choice));
        }
        let fits = |run: &Run, vocab| {
            check_fits(run, vocab, per_parameter, choice.uses_host_memory())
                .map_err(|(key, problem)| Error::input(config.origin(key), problem))
        };
        // Once without the vocabulary, so as not to tokenise a corpus for a hopeless run.
        fits(&run, 0)?;

        let load = run.start.resume.as_ref().map(|resume| &resume.folder);
        let resume = load.map(|load| &**load).map(Checkpoint::newest).transpose()?.flatten();
        // With one folder for both, finding nothing to load is how every run begins.
        if let (None, Some(load)) = (&resume, load)
            && run.checkpoints.save.as_ref() != Some(load)
        {
            let problem = format!("{} holds no checkpoint", load.display());
            return Err(Error::input(config.origin("load"), problem));
        }
        let data = RunData::open(config, &run)?;
        let mut description = Description::new(&run, &data);
        fits(&run, description.vocab)?;

        let mut notes = [run.notes.clone(), data.notes.clone()].concat();
        #[cfg(any(feature = "cuda", feature = "vulkan"))]
        if choice != DeviceChoice::Cpu {
            notes.extend(crate::kernel_cache::configure().map(str::to_owned));
        }
        notes.extend(
            burn_lowbit::slow_products(&device)
                .map(|why| format!("matrix products will be slower than they could be: {why}")),
        );
        if let Some(checkpoint) = &resume {
            notes.extend(description.reconcile(
                checkpoint,
                run.checkpoints.on_schedule_change,
                config,
            )?);
            run.schedule = description.schedule;
        }
        let folders = [
            ("save", run.checkpoints.save.as_ref()),
            ("log_dir", run.log_dir.as_ref()),
            ("tensorboard_dir", run.profile.as_ref().map(|profile| &profile.folder)),
        ];
        for (key, folder) in folders {
            if let Some(folder) = folder {
                check_writable(folder).map_err(|error| Error::input(config.origin(key), error))?;
            }
        }
        match &run.checkpoints.save {
            Some(save) => checkpoint::check_not_foreign(save, resume.as_ref())
                .map_err(|problem| Error::input(config.origin("save"), problem))?,
            None => notes.push("the model will not be saved: give --out or set `save`".to_owned()),
        }
        Ok(Self {
            run,
            data,
            description,
            config_json: config.to_json(),
            choice,
            device,
            resume,
            notes,
        })
    }

    /// The run's description.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// The rows of the model's token table, padding included.
    pub fn vocab(&self) -> usize {
        self.description.vocab
    }

    /// Builds or restores the model and trains it, telling `observer` what happens. On a
    /// terminal, standard error also gets a progress bar.
    pub fn train(self, mut observer: impl FnMut(Event) + Send + 'static) -> Result<Trained, Error> {
        let mut note = |text| observer(Event::Note(text));
        self.summary().into_iter().chain(self.notes).for_each(&mut note);
        let Self { run, data, description, config_json, choice, device, resume, .. } = self;

        let mut trainer = Trainer::new(&run, description.vocab, &device)?;
        if let Some(checkpoint) = &resume {
            trainer = checkpoint.restore(trainer)?;
            note(format!("resumed from {}", checkpoint.folder.display()));
        }
        let (step, skips_in_a_row) = resume.as_ref().map_or((0, 0), Checkpoint::position);
        if step >= run.steps.train {
            note(format!(
                "all {step} steps are done; to go on, raise `train_iters` and set `override_lr_scheduler=true`"
            ));
        } else if resume.is_some() && run.schedule.rate(trainer.optimizer.updates()) == 0.0 {
            note(
                "the learning rate has decayed to 0, so further steps change no weight".to_owned(),
            );
        }
        let (metrics, superseded) = match &run.log_dir {
            Some(folder) => Metrics::open(folder, step)?,
            None => (Metrics::discard(), None),
        };
        if let Some(path) = superseded {
            note(format!("moved the metrics after step {step} to {}", path.display()));
        }
        let profiler = Profiler::new(&run, step, choice, &device, note);

        let batches = |samples, steps| Arc::new(Batches::new(samples, run.batch, steps, &device));
        let validations = run.steps.train / run.steps.eval_interval + 1;
        let train = batches(Some(data.train), run.steps.train);
        let valid = batches(data.valid, validations * run.steps.eval_batches);
        let resumed_in_place =
            |save: &Path| resume.as_ref().is_some_and(|checkpoint| checkpoint.is_in(save));
        let session = Session {
            step,
            skips_in_a_row,
            test: batches(data.test, run.steps.eval_batches),
            saver: Saver::new(&run.checkpoints, description, &config_json, &data.tokenizer)?,
            saved_step: run
                .checkpoints
                .save
                .as_deref()
                .is_some_and(resumed_in_place)
                .then_some(step),
            metrics,
            memory: PeakMemory::new(choice, &device),
            profiler,
            bar: progress::bar(step, run.steps.train),
            observer: Box::new(observer),
            run,
        };
        let trainer = learner::launch(session, trainer, train, valid)?;
        Ok(Trained { trainer, tokenizer: data.tokenizer })
    }

    fn summary(&self) -> [String; 2] {
        let Run { model, batch, precision, steps, .. } = &self.run;
        let parameters = HumanCount(neox_model::parameter_count(model, self.vocab()) as u64);
        let precision = match precision {
            Precision::Fp32 if matches!(self.choice, DeviceChoice::Cuda(_)) => {
                "FP32 (products may be TF32)"
            }
            Precision::Fp32 => "FP32",
            Precision::Fp16(_) => "FP16",
            Precision::Bf16 => "BF16",
        };
        let settings = optimizer::config(&self.run);
        let (bits, rule) = (settings.state.bits(), settings.rule.name());
        let weights = match settings.precision {
            burn_lowbit::Precision::Fp32 => String::new(),
            _ => format!(" ({} weights)", settings.weights),
        };
        let corpus = &self.data.corpus;
        [
            format!(
                "{parameters} parameters in {precision}{weights} with {bits}-bit {rule}, on {}",
                self.choice
            ),
            format!(
                "{} steps of {} x {} tokens, from {} tokens in {} documents",
                HumanCount(steps.train),
                batch.global(),
                batch.seq_length,
                HumanCount(corpus.tokens()),
                HumanCount(corpus.documents() as u64),
            ),
        ]
    }
}

/// Names the keys that chose a type which the device lacks, and the flags that choose another.
fn lacks_precision(config: &Config, precision: Precision, choice: DeviceChoice) -> Error {
    let (name, switch, other) = match precision {
        Precision::Bf16 => ("BF16", "bf16.enabled", "fp16"),
        Precision::Fp16(_) => ("FP16", "fp16.enabled", "fp32"),
        Precision::Fp32 => {
            return Error::input(format!("--device {choice}"), "it cannot compute in FP32");
        }
    };
    let key = if config.is_set("precision") { "precision" } else { switch };
    let mut problem =
        format!("--device {choice} cannot compute in {name}; use --set precision={other}");
    if config.is_set(switch) {
        problem += &format!(" --set {switch}=false");
    }
    Error::input(config.origin(key), problem)
}

#[cfg(test)]
mod tests {
    use neox_config::Sources;

    use super::*;

    #[test]
    fn a_gpu_without_bf16_names_the_key_and_flags_that_work() {
        for (key, value) in [("precision", "bfloat16"), ("bf16.enabled", "true")] {
            let load = |flags: &[&str]| {
                let mut set = vec!["fp16=null".to_owned(), format!("{key}={value}")];
                set.extend(flags.iter().map(|&flag| flag.to_owned()));
                let (data, tokenizer) = (Some("unused".into()), Some("bytes".to_owned()));
                let sources = Sources { set, data, tokenizer, ..Sources::default() };
                let yaml = include_str!("../../../configs/bnb_125M.yml");
                Config::load_text("bnb_125M.yml", yaml, &sources).unwrap()
            };
            let config = load(&[]);
            let error = lacks_precision(&config, Precision::Bf16, DeviceChoice::Cuda(0));
            let message = error.to_string();
            let start = format!("{}: --device cuda:0 cannot compute in BF16", config.origin(key));
            assert!(error.is_bad_input() && message.starts_with(&start), "{message}");
            let advised = load(&message.split(" --set ").skip(1).collect::<Vec<_>>());
            assert!(matches!(advised.run().unwrap().precision, Precision::Fp16(_)), "{message}");
        }
    }
}

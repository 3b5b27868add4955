//! From checked keys to a [`Run`]: defaults, derived values and the rules between keys.

mod architecture;
mod batch;
mod checkpoints;
mod data;
mod dpo;
mod groups;
mod int8;
mod model;
mod observers;
mod offload;
mod optimizer;
mod parallel;
mod precision;
mod rule;
mod schedule;
pub(crate) mod start;

use std::path::PathBuf;

use crate::keys::namesakes;
use crate::reader::Reader;
use crate::{
    Config, Error, Model, Place, Recomputation, RuleConfig, Run, Start, Steps, Storage, Tokenizer,
};
use parallel::Parallelism;

fn reader(config: &Config) -> Result<Reader<'_>, Error> {
    // First, so that another architecture is refused by its name and not by one of its details.
    architecture::check(config)?;
    Reader::new(config)
}

impl Config {
    /// Checks every key and resolves the run. Data and tokenizer files are not opened.
    pub fn run(&self) -> Result<Run, Error> {
        let mut notes = self.merge_notes.clone();
        let mut reader = reader(self)?;
        let keys = &mut reader;

        // Its keys have been merged already.
        keys.value("recipe");
        let parallelism = Parallelism::read(keys)?;
        let (model, model_notes) = model::read(keys, &parallelism)?;
        notes.extend(model_notes);
        let mut batch = batch::read(keys, &parallelism, &model)?;
        let steps = steps(keys)?;
        let precision = precision::read(keys, &mut notes)?;
        let fp32_gradients = precision::fp32_gradients(keys, precision, parallelism.zero_stage)?;
        let optimizer = optimizer::read(keys, precision, fp32_gradients)?;
        let (int8, frozen) = int8::read(keys, &model, &optimizer)?;
        if frozen.is_some() && matches!(optimizer.rule, RuleConfig::Muon(_)) {
            let problem = "Muon trains the blocks' matrices, and LoRA freezes those; use Adam";
            return Err(keys.error(rule::chooser(keys), problem));
        }
        if frozen.as_ref().is_some_and(|frozen| frozen.base == Storage::Nf4) {
            notes.push(format!("{}; prefer LoRA over INT8 if that fits", Storage::NF4_COST));
        }
        let dpo = dpo::read(keys, &model, &mut notes)?;
        let schedule = schedule::read(keys, optimizer.rule, &model, steps.train)?;
        let start = start::read(keys)?;
        let checkpoints = checkpoints::read(keys, steps.train, start.resume.is_some())?;
        let divergence = observers::divergence(keys, checkpoints.save.is_some())?;
        let log_dir = keys.path("log_dir")?.or_else(|| checkpoints.save.clone());
        let tensorboard = observers::tensorboard(keys)?;
        let wall_clock_breakdown = keys.flag("wall_clock_breakdown")?;
        let memory_profiling = keys.flag("memory_profiling")?;
        let monitor = observers::monitor(keys, precision, &optimizer, int8.is_some())?;
        let trace_folder = tensorboard.as_ref().map(|board| &*board.folder).or(log_dir.as_deref());
        let profile = observers::profile(keys, trace_folder)?;
        let seed = seed(keys)?;
        let recomputation = recomputation(keys, model.layers)?;
        let cuda_graph = keys.flag("cuda_graph")?;
        batch::check_token_counts(keys, &batch, &steps)?;

        let offload = offload::read(keys)?;
        let trained = (&model, &optimizer, frozen.as_ref());
        let mut parallel = parallelism.lay_out(keys, trained, &mut batch, &mut notes)?;
        if offload.weights != Place::Device {
            parallel.zero_stage = 3;
        }

        // Last, so that a config can be checked whole before there is data for it.
        let data = data::read(keys)?;
        notes.extend(reader.summary());
        notes.extend(namesakes(self));
        notes.extend(observers::wandb_note(self, tensorboard.as_ref()));

        Ok(Run {
            model,
            precision,
            int8,
            frozen,
            dpo,
            optimizer,
            schedule,
            batch,
            parallel,
            offload,
            data,
            steps,
            start,
            checkpoints,
            divergence,
            log_dir,
            tensorboard,
            wall_clock_breakdown,
            memory_profiling,
            monitor,
            profile,
            seed,
            recomputation,
            cuda_graph,
            notes,
        })
    }

    /// Where the first weights come from. Unlike [`Config::run`], this needs no key that a model
    /// [could supply](Config::with_model).
    pub fn start(&self) -> Result<Start, Error> {
        start::read(&mut reader(self)?)
    }

    /// The folder that checkpoints go to. Like [`Config::start`], this needs no other key.
    pub fn save_folder(&self) -> Result<Option<PathBuf>, Error> {
        reader(self)?.path("save")
    }

    /// The run's seed. This too needs no other key.
    pub fn seed(&self) -> Result<u32, Error> {
        seed(&mut reader(self)?)
    }

    /// The tokenizer that the keys name, if they name one.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>, Error> {
        data::tokenizer(&mut reader(self)?)
    }

    /// The network, with notes on it. This needs no training key.
    pub fn model(&self) -> Result<(Model, Vec<String>), Error> {
        let keys = &mut reader(self)?;
        let parallelism = Parallelism::read(keys)?;
        model::read(keys, &parallelism)
    }
}

fn seed(keys: &mut Reader) -> Result<u32, Error> {
    Ok(keys.whole("seed", 0..=u32::MAX)?.unwrap_or(1234))
}

fn steps(keys: &mut Reader) -> Result<Steps, Error> {
    let epochs = match keys.word("train_epochs", "auto") {
        true => Some(keys.config.survey.epochs.unwrap_or(Steps::USUAL_EPOCHS)),
        false => keys.count("train_epochs")?,
    };
    let train = match (keys.count("train_iters")?, epochs) {
        (Some(steps), None) => steps,
        (None, Some(_)) => keys.config.survey.steps.unwrap_or(1),
        (None, None) => return Err(keys.missing("train_iters")),
        (Some(_), Some(_)) => {
            let other = keys.config.origin("train_iters");
            let problem = format!("cannot be combined with {other}; add --set train_iters=null");
            return Err(keys.error("train_epochs", problem));
        }
    };
    let eval_batches = match keys.word("eval_iters", "all") {
        true => Steps::ALL_BATCHES,
        false => keys.whole("eval_iters", 0..=u64::MAX)?.unwrap_or(100),
    };
    let patience = keys.effective_if(eval_batches > 0, |keys| {
        keys.whole("early_stopping_patience", 0..=u64::MAX)
    })?;
    Ok(Steps {
        train,
        epochs,
        exit_interval: keys.whole("exit_interval", 0..=u64::MAX)?.filter(|&n| n > 0),
        eval_interval: interval(keys, ["eval_interval", "evals_per_run"], train)?.unwrap_or(1000),
        eval_batches,
        patience: patience.filter(|&patience| patience > 0),
        log_interval: interval(keys, ["log_interval", "logs_per_run"], train)?.unwrap_or(100),
    })
}

/// The steps between two events, by the key that gives those or else the one that counts the events.
fn interval(keys: &mut Reader, [own, count]: [&str; 2], steps: u64) -> Result<Option<u64>, Error> {
    let interval = keys.count(own)?;
    let count = keys.effective_if(interval.is_none(), |keys| keys.count(count))?;
    Ok(interval.or(count.map(|count| steps.div_ceil(count).max(1))))
}

fn recomputation(keys: &mut Reader, all: usize) -> Result<Recomputation, Error> {
    let layers = match keys.word("checkpoint_activations", "auto") {
        true => keys.config.fit.map_or(0, |fit| fit.recomputed.min(all)),
        false => all * usize::from(keys.flag("checkpoint_activations")?),
    };
    let group = keys.effective_if(layers > 0, |keys| keys.size("checkpoint_num_layers"))?;
    Ok(Recomputation { layers, group: group.unwrap_or(1) })
}

//! A run from its config to its trained model. All that can be checked is checked first.

mod checks;
pub(crate) mod foreign;
mod outlook;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use burn::tensor::Device;
use indicatif::{HumanCount, ProgressBar};
use lowbit_ranks::World;
use neox_config::{Config, Precision, Run};
use neox_data::Tokenizer;

use crate::checkpoint::{Description, Needs, Room, Saver};
use crate::data::{Batches, Purpose, RunData, tokenizer_of};
use crate::lock::Locks;
use crate::memory::{MemoryLimit, Meter, PeakMemory, RunFile, check_fits};
use crate::plan::adapter_parameters;
use crate::profile::Profiler;
use crate::session::{Logs, Session};
use crate::setup::Setup;
use crate::team::{Team, share_cores};
use crate::trainer::Weights;
use crate::{DeviceChoice, Error, Event, Trainer, learner, optimizer, progress};
use checks::{check_folders, check_load, check_room, explain_growth, lacks_precision, lock_early};
use outlook::outlook;

/// A run that has passed its checks, with its data open and its model not yet built. It keeps
/// other trainers out of its folders until it ends or is dropped.
pub struct Job {
    team: Team,
    setup: Setup,
    data: RunData,
    description: Description,
    choice: DeviceChoice,
    device: Device,
    dashboard: bool,
    stop: Arc<AtomicBool>,
    room: Option<Room>,
    locks: Locks,
}

/// What a run leaves in memory.
pub struct Trained {
    /// The model and optimizer after the last step.
    pub trainer: Trainer,
    /// The tokenizer of its data.
    pub tokenizer: Tokenizer,
}

impl Job {
    /// Checks the config, the device, the memory, the folders, the data, and the model or
    /// checkpoint to start from.
    pub fn prepare(config: &Config, device: DeviceChoice) -> Result<Self, Error> {
        Self::prepare_within(config, device, MemoryLimit::Device)
    }

    /// The same, with the run's [`Plan`](crate::Plan) held against `limit`.
    pub fn prepare_within(
        config: &Config,
        device: DeviceChoice,
        limit: MemoryLimit,
    ) -> Result<Self, Error> {
        Self::prepare_in(&World::default(), config, device, limit)
    }

    /// The same for one of the processes of `world`, all of which must go on to
    /// [`train`](Self::train). If one is refused, all are. Only the first tells its observer anything.
    pub fn prepare_in(
        world: &World,
        config: &Config,
        device: DeviceChoice,
        limit: MemoryLimit,
    ) -> Result<Self, Error> {
        let (team, ranks) = (Team::of(world), world.ranks().size() as u32);
        let config = config.with_ranks(NonZeroU32::new(ranks).expect("this is one of them"));
        share_cores(world.neighbours().size());
        let (neighbours, place) = (world.neighbours(), world.neighbours().rank());
        let devices = neighbours.exchange(device.identity(place));
        let sharers = devices.iter().filter(|&other| *other == devices[place]).count();
        let prepare = || Self::prepare_own(world, &config, (device, sharers), limit);
        let mut job = team.leader_first(prepare)?;

        let Setup { run, resume, .. } = &job.setup;
        // First, since the data has a say in the settings.
        team.check_same("data", job.data_fingerprint())?;
        team.check_same("settings", format!("{:?}", Run { notes: Vec::new(), ..run.clone() }))?;
        team.check_same(
            "checkpoint",
            format!("{:?}", resume.as_ref().map(|it| it.position().step)),
        )?;
        let layout = job.team.lay_out(world, &run.parallel, (job.choice, &job.device), sharers);
        job.setup.notes.splice(..0, layout);
        // With no time to finish a step and save after Ctrl-C, it saves as often as it can afford.
        if let Some(notice) = world.short_notice().filter(|_| !config.is_set("checkpoint_seconds"))
        {
            job.setup.run.checkpoints.rolling_interval = Some(notice);
        }
        Ok(job)
    }

    /// One rank's checks, which involve no other. It is one of `sharers` on its device.
    fn prepare_own(
        world: &World,
        config: &Config,
        (device, sharers): (DeviceChoice, usize),
        limit: MemoryLimit,
    ) -> Result<Self, Error> {
        let team = Team::of(world);
        let mut locks = if team.leads() { lock_early(config)? } else { Locks::default() };
        let mut setup = Setup::new(config, Needs::All)?;
        let (choice, device) = device.open_for(world.neighbours().rank())?;
        let settings = optimizer::config(&setup.run);
        settings.validate().map_err(|error| Error::input(config.origin("optimizer"), error))?;
        if !settings.precision.runs_on(&device) {
            return Err(lacks_precision(config, setup.run.precision, choice));
        }
        check_load(&setup)?;

        // Before the data, so as not to tokenise a corpus for a hopeless run.
        let tokenizer = tokenizer_of(&setup.config, &setup.run)?;
        let vocab = setup.run.model.padded_vocab(tokenizer.vocab_size());
        let fits = |setup: &Setup| check_fits(setup, vocab, (choice, &device), limit, sharers);
        // Without either, the length is the model's longest until the data makes it less.
        if config.is_set("seq_length") || setup.base.is_some() {
            fits(&setup)?;
        }
        let data = RunData::open(&mut setup, tokenizer, Purpose::Training)?;
        let planned = fits(&setup).map_err(|error| explain_growth(&setup, error))?;
        setup.notes.insert(0, planned);
        data.draw(&setup.config)?;
        let mut description = Description::new(&setup, &data);

        let mut notes = [&*setup.notes, &setup.run.notes, &data.notes].concat();
        let head_size = setup.run.model.hidden / setup.run.model.heads;
        notes.extend(choice.attention_note(&device, settings.precision.dtype(), head_size));
        if setup.run.int8.is_some() || setup.run.frozen.is_some() {
            notes.extend(choice.int8_note(&device));
        }
        if let Some(checkpoint) = &setup.resume {
            notes.extend(description.reconcile(checkpoint, &setup, &data)?);
            setup.run.schedule = description.schedule;
        } else if let Some(base) =
            setup.weights.as_ref().filter(|base| base.vocab() != description.vocab)
        {
            let (entries, rows) = (data.tokenizer.vocab_size(), base.vocab());
            let problem = format!(
                "the tokenizer has {entries} entries, but {} has rows for {rows}",
                base.name()
            );
            return Err(Error::input(setup.config.origin("tokenizer_type"), problem));
        }
        let mut room = None;
        if team.leads() {
            notes.extend(check_folders(&setup, &mut locks)?);
            room = check_room(&setup, vocab, &mut notes)?;
        }
        setup.notes = notes;
        let (dashboard, stop) = Default::default();
        Ok(Self { team, setup, data, description, choice, device, dashboard, stop, room, locks })
    }

    /// Has Burn's dashboard take over the terminal during training, in place of the progress bar.
    /// Standard input and output must be that terminal. What the observer prints there is lost.
    pub fn with_dashboard(self, dashboard: bool) -> Self {
        Self { dashboard, ..self }
    }

    /// Has the run finish its step, save and return once `stop` is set.
    pub fn with_stop(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    /// The device that it trains on, which is never [`DeviceChoice::Auto`].
    pub fn device(&self) -> DeviceChoice {
        self.choice
    }

    /// Whether it ends with a validation loss.
    pub fn has_validation(&self) -> bool {
        self.data.valid.is_some()
    }

    /// The same text for runs with the same tokenizer and documents to train and validate on.
    pub fn data_fingerprint(&self) -> String {
        self.data.whole_fingerprint()
    }

    /// The run's description.
    pub fn run(&self) -> &Run {
        &self.setup.run
    }

    /// The rows of the model's token table, padding included.
    pub fn vocab(&self) -> usize {
        self.description.vocab
    }

    /// Builds, loads or restores the model and trains it, telling `observer` what happens. On a
    /// terminal, standard error also gets a progress bar.
    pub fn train(self, mut observer: impl FnMut(Event) + Send + 'static) -> Result<Trained, Error> {
        let leads = self.team.leads();
        let mut observer = move |event| {
            if leads {
                observer(event);
            }
        };
        let mut note = |text| observer(Event::Note(text));
        self.summary().into_iter().chain(self.setup.notes.clone()).for_each(&mut note);
        let Setup { run, resume, .. } = &self.setup;
        let create = || RunFile::create(run, self.vocab(), self.choice, resume.is_some());
        let run_file = self.team.agree(if leads { create() } else { Ok(None) })?;
        let meter = Meter::new(&self.device, run.memory_profiling);
        let trainer = self.team.agree(self.trainer(&mut note))?;
        let Self { team, setup, data, description, choice, device, locks, .. } = self;
        let Setup { config, run, resume, .. } = setup;

        let at = resume.as_ref().map(|resume| resume.position().clone()).unwrap_or_default();
        let step = at.step;
        let updates = trainer.optimizer.updates();
        resume.iter().filter_map(|it| outlook(&run, it, updates)).for_each(&mut note);
        let (logs, moved) = Logs::open(&run, description.vocab, step, &team)?;
        moved.into_iter().for_each(&mut note);
        let profiler = Profiler::new(&run, step, choice, &device, meter, note);

        let (batch, steps, replicas) = (run.batch, run.steps, &team.replicas);
        let train =
            Arc::new(Batches::new(Some(data.train.clone()), batch, steps.train, replicas, &device));
        let [valid, test] = [data.valid, data.test].map(|samples| {
            Arc::new(Batches::held_out(samples, batch, steps.eval_batches, replicas, &device))
        });
        let vocab = description.vocab;
        let saver =
            Saver::new(&run.checkpoints, description, &config.to_json(), &data.tokenizer, &team);
        let mut saver = team.agree(saver)?;
        if let Some((saver, checkpoint)) = saver.as_mut().zip(resume) {
            saver.go_on_from(&checkpoint);
        }
        let session = Session {
            device: device.clone(),
            vocab,
            first_step: step,
            at,
            is_loss_finite: true,
            samples: data.train,
            test,
            saver,
            locks,
            has_failed_to_save: false,
            room: self.room,
            logs,
            stop: self.stop,
            memory: PeakMemory::new(choice, &device),
            run_file,
            profiler,
            bar: if self.dashboard || !leads {
                ProgressBar::hidden()
            } else {
                progress::bar(step, run.steps.train)
            },
            observer: Box::new(observer),
            run,
            team,
        };
        let trainer = learner::launch(session, trainer, train, valid, self.dashboard && leads)?;
        Ok(Trained { trainer, tokenizer: data.tokenizer })
    }

    fn trainer(&self, mut note: impl FnMut(String)) -> Result<Trainer, Error> {
        let Setup { run, weights, resume, .. } = &self.setup;
        let Some(weights) = weights else {
            return Trainer::fresh(run, self.vocab(), &self.team, &self.device);
        };
        let source = if resume.is_some() { Weights::Own(weights) } else { Weights::Base(weights) };
        let (mut trainer, name) =
            (Trainer::load(run, source, &self.team, &self.device)?, weights.name());
        match resume.as_ref().zip(run.start.resume.as_ref()) {
            Some((checkpoint, wanted)) if wanted.optimizer => {
                // A finished run has no use for the state, and may not have kept it.
                if checkpoint.has_optimizer() || checkpoint.position().step < run.steps.train {
                    trainer.optimizer = checkpoint.restore(trainer.optimizer)?;
                }
                note(format!("resumed from {name}"));
            }
            Some(_) => note(format!(
                "resumed from {name} with `no_load_optim`: the optimizer, the loss scale and the \
                 learning rate schedule start afresh"
            )),
            None => note(format!("fine-tuning {name}")),
        }
        Ok(trainer)
    }

    fn summary(&self) -> [String; 2] {
        let Run { model, batch, precision, steps, .. } = self.run();
        let parameters = HumanCount(neox_model::parameter_count(model, self.vocab()) as u64);
        let precision = match precision {
            Precision::Fp32 => "FP32",
            Precision::Fp16(_) => "FP16",
            Precision::Bf16 => "BF16",
        };
        let settings = optimizer::config(self.run());
        let (bits, rule) = (settings.state.bits(), settings.rule.name());
        let weights = match settings.precision {
            burn_lowbit::Precision::Fp32 => String::new(),
            _ => format!(" ({} weights)", settings.weights),
        };
        let parameters = match &self.run().frozen {
            Some(_) => format!(
                "LoRA over {parameters} frozen parameters, the blocks' matrices in INT8: {}",
                HumanCount(adapter_parameters(self.run()))
            ),
            None => parameters.to_string(),
        };
        let products = if self.run().int8.is_some() { " and INT8 products" } else { "" };
        [
            format!(
                "{parameters} parameters in {precision}{weights} with {bits}-bit {rule}{products}, on {}",
                self.choice
            ),
            format!(
                "{} steps of {} x {} tokens, from {}",
                HumanCount(steps.train),
                batch.global(),
                batch.seq_length,
                self.data.summary(),
            ),
        ]
    }
}

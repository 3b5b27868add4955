//! A run from its config to its trained model. All that can be checked is checked first.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use indicatif::ProgressBar;
use lowbit_ranks::World;
use neox_config::{Config, Fit, Run};
use neox_data::Tokenizer;
use neox_device::{DeviceChoice, share_cores};
use neox_setup::{MemoryLimit, Placement, Prepared, Setup, outlook, refuse_pipes};
use neox_store::Saver;

use crate::learner::{self, Model, Training};
use crate::loader::Steps;
use crate::logs::Logs;
use crate::meter::Meter;
use crate::observers::{
    EarlyStopping, Evaluation, Logging, Monitoring, Observer, Profiling, Saving, Watchdog,
};
use crate::process_groups::ProcessGroups;
use crate::profiler::Profiler;
use crate::session::Session;
use crate::trainer::{Weights, size_pages};
use crate::{Error, Event, Trainer};

/// A run that has passed its checks. It keeps other trainers out of its folders until it ends or is
/// dropped.
pub struct Job {
    /// What it is, and what it trains on.
    pub prepared: Prepared,
    /// Has Burn's dashboard take over the terminal during training, in place of the progress bar.
    /// Standard input and output must be that terminal. What the listener prints there is lost.
    pub with_dashboard: bool,
    /// Once this is set, the run finishes its step, saves and returns.
    pub stop: Arc<AtomicBool>,
    groups: ProcessGroups,
}

/// What a run leaves in memory.
pub struct Trained {
    /// The model and optimizer after the last step.
    pub trainer: Trainer,
    /// The tokenizer of its data.
    pub tokenizer: Tokenizer,
}

impl Job {
    /// Checks all that can be checked, as one of the processes of `world`. They must all go on to
    /// [`train`](Self::train). If one is refused, all are.
    pub fn prepare(
        world: &World,
        config: &Config,
        device: DeviceChoice,
        limit: MemoryLimit,
    ) -> Result<Self, Error> {
        let (mut groups, ranks) = (ProcessGroups::of(world), world.ranks().size() as u32);
        let config = config.with_ranks(NonZeroU32::new(ranks).expect("this is one of them"));
        let (neighbours, place) = (world.neighbours(), world.neighbours().rank());
        share_cores(neighbours.size());
        let devices = neighbours.exchange(device.identity(place));
        let sharers = devices.iter().filter(|&other| *other == devices[place]).count();
        let hosts_favor_bf16 = !groups.gather(&DeviceChoice::Cpu.favors_bf16()).contains(&false);
        let (neighbours, leads) = (neighbours.size(), groups.leads());
        let placement = Placement { device, place, neighbours, sharers, leads, hosts_favor_bf16 };
        if ranks > 1 {
            groups.agree(refuse_pipes(&config, "ranks"))?;
        }
        let prepare = |config| groups.leader_first(|| Ok(Prepared::new(config, placement, limit)?));
        let mut prepared = prepare(&config)?;
        // Ranks that find more or less memory free must all take the most frugal of their choices.
        let fits =
            groups.gather(&prepared.setup.config.fit().map(|fit| (fit.micro, fit.recomputed)));
        let frugal = fits.iter().flatten().copied().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        if let Some((micro, recomputed)) = frugal.filter(|_| fits.iter().any(|it| *it != fits[0])) {
            drop(prepared);
            prepared = prepare(&config.with_fit(Fit { micro, recomputed }))?;
        }

        let Setup { run, resume, notes, .. } = &mut prepared.setup;
        // First, since the data has a say in the settings.
        groups.check_same("data", prepared.data.whole_fingerprint())?;
        groups.check_same("settings", format!("{:?}", Run { notes: Vec::new(), ..run.clone() }))?;
        let step = resume.as_ref().map(|checkpoint| checkpoint.position().step);
        groups.check_same("checkpoint", format!("{step:?}"))?;
        let device = (prepared.choice, &prepared.device);
        notes
            .splice(..0, groups.lay_out(world, (run, prepared.description.vocab), device, sharers));
        // With no time to finish a step and save after Ctrl-C, it saves as often as it can afford.
        if let Some(notice) = world.short_notice().filter(|_| !config.is_set("checkpoint_seconds"))
        {
            run.checkpoints.rolling_interval = Some(notice);
        }
        Ok(Self { prepared, with_dashboard: false, stop: Arc::default(), groups })
    }

    /// The run's description.
    pub fn run(&self) -> &Run {
        &self.prepared.setup.run
    }

    /// Builds, loads or restores the model and trains it. The first rank tells `listener` what happens,
    /// and on a terminal it also draws a progress bar on standard error.
    pub fn train(self, listener: impl FnMut(Event) + Send + 'static) -> Result<Trained, Error> {
        let Self { prepared, with_dashboard, stop, groups } = self;
        let (leads, summary, run_file) = (groups.leads(), prepared.summary(), prepared.run_file()?);
        let Prepared { setup, data, description, choice, device, room, locks, mut reference } =
            prepared;
        let mut at = setup.resume.as_ref().map(|it| it.position().clone()).unwrap_or_default();
        // Losses on other validation data are no measure for those to come.
        let scored = setup.resume.as_ref().map(|it| &it.description().validation_fingerprint);
        at.lowest = at.lowest.filter(|_| scored == Some(&description.validation_fingerprint));
        let mut session = Session {
            run: setup.run.clone(),
            groups,
            device: device.clone(),
            vocab: description.vocab,
            first_step: at.step,
            at,
            is_loss_finite: true,
            stops_early: false,
            saver: None,
            logs: Logs::default(),
            stop,
            bar: ProgressBar::hidden(),
            listener: Box::new(listener),
        };
        summary.into_iter().chain(setup.notes.clone()).for_each(|note| session.note(note));
        let (run, step, groups) = (&setup.run, session.first_step, session.groups.clone());
        groups.agree(run.log_dir.iter().filter(|_| leads).try_for_each(|it| run_file.write(it)))?;
        let meter = Meter::new(&device, run.memory_profiling);
        let trainer = groups.agree(neox_alloc::frugally(|| first_trainer(&setup, &mut session)))?;
        if reference.is_none() && run.dpo.is_some_and(|dpo| !dpo.reference_free) {
            reference = session.reference(&trainer, &data.orders().collect::<Vec<_>>())?;
            if reference.is_none() {
                session.note("stopped before the first step; nothing has been saved".to_owned());
                return Ok(Trained { trainer, tokenizer: data.tokenizer });
            }
        }
        let reference = reference.map(Arc::new);
        session.open_logs()?;
        let profiler = Profiler::new(run, step, choice, &device, meter, |note| session.note(note));

        let (config, ranks) = (setup.config.to_json(), groups.all.clone());
        let saver = Saver::new(
            &run.checkpoints,
            description,
            &config,
            &data.tokenizer,
            reference.clone(),
            ranks,
        );
        session.saver = groups.agree(saver)?;
        if let (Some(saver), Some(checkpoint)) = (&mut session.saver, &setup.resume) {
            saver.go_on_from(checkpoint);
        }
        let [valid_steps, test_steps] = data.held_out_steps;
        let parts = [
            (Some(data.train.clone()), run.steps.train),
            (data.valid, valid_steps),
            (data.test, test_steps),
        ];
        let [train, validation, test] =
            Steps::of_run(run, parts, reference, &groups.replicas, &device);
        let observers: Vec<Box<dyn Observer>> = vec![
            Box::new(Logging),
            Box::new(Monitoring),
            Box::new(Watchdog::new(data.train)),
            Box::new(Saving::new(locks, room, setup.base.is_some())),
            Box::new(Evaluation { validation: validation.clone(), test }),
            Box::new(EarlyStopping),
            Box::new(Profiling { file: run_file, of_others: Vec::new() }),
        ];
        if leads && !with_dashboard {
            session.bar = learner::bar(step, run.steps.train);
        }
        let model = Model::new(trainer, profiler, run.schedule);
        // This closes the files of the model that the run began from.
        drop(setup);
        let training = Training { session, observers };
        learner::launch(training, model.clone(), [train, validation], with_dashboard && leads)?;
        let trainer = model.slot().take().expect("the run has not failed");
        Ok(Trained { trainer, tokenizer: data.tokenizer })
    }
}

fn first_trainer(
    Setup { run, weights, resume, .. }: &Setup,
    session: &mut Session,
) -> Result<Trainer, Error> {
    let source = match weights {
        None => Weights::Random,
        Some(model) if resume.is_some() => Weights::Own(model),
        Some(model) => Weights::Base(model),
    };
    size_pages(run, session.vocab, &session.device)?;
    let mut trainer = Trainer::build(run, session.vocab, source, &session.groups, &session.device)?;
    let Some(name) = weights.as_ref().map(|model| model.name()) else { return Ok(trainer) };
    let Some((checkpoint, wanted)) = resume.as_ref().zip(run.start.resume.as_ref()) else {
        session.note(format!("fine-tuning {name}"));
        return Ok(trainer);
    };
    // A finished run has no use for the state, and may not have kept it.
    let has_finished = session.first_step >= run.steps.train
        || checkpoint.valid_loss().is_some_and(|loss| session.at.stops_early(run.steps, loss));
    if wanted.optimizer && (checkpoint.has_optimizer() || !has_finished) {
        trainer.optimizer = checkpoint.restore(trainer.optimizer)?;
    }
    let afresh = " with `no_load_optim`: the optimizer, the loss scale and the learning rate \
                  schedule start afresh";
    session.note(format!("resumed from {name}{}", if wanted.optimizer { "" } else { afresh }));
    outlook(run, checkpoint, trainer.optimizer.updates())
        .into_iter()
        .for_each(|it| session.note(it));
    Ok(trainer)
}

//! The training loop: so many steps, each followed by a pause in which the observers do their work.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Instant;

use burn::data::dataloader::Progress;
use burn::train::{
    EventProcessorTraining, Learner, LearnerEvent, SupervisedLearningStrategy,
    SupervisedTrainingEventProcessor, TrainingComponents, TrainingItem,
};
use burn_lowbit::StepOutcome;
use neox_metrics::{HeldOut, Phase, StepRow};

use super::model::{Model, Stepped, lock};
use super::progress::status;
use crate::Error;
use crate::loader::{Loader, Step};
use crate::observers::{Observer, Pause, Taken};
use crate::session::Session;

/// Trains by steps and not by epochs. Burn lends a strategy only `&self`, and takes no result from it.
pub(super) struct BySteps {
    pub training: Mutex<Training>,
    pub outcome: Mutex<Result<(), Error>>,
}

pub(crate) struct Training {
    pub session: Session,
    /// They are told of each moment in this order.
    pub observers: Vec<Box<dyn Observer>>,
}

impl SupervisedLearningStrategy<Model> for BySteps {
    fn fit(
        &self,
        components: TrainingComponents<Model>,
        mut learner: Learner<Model>,
        train: Loader,
        _: Loader,
        _first_epoch: usize,
    ) -> (Model, SupervisedTrainingEventProcessor<Model>) {
        let TrainingComponents { mut event_processor, interrupter, .. } = components;
        let (mut training, items_total) = (lock(&self.training), train.num_items());
        let stop = training.session.stop.clone();
        let mut send = |event| interrupter.fail_on_error(event_processor.process_train(event));
        send(LearnerEvent::StartSplit { epoch_number: 1, total_items: items_total });
        *lock(&self.outcome) = training.run(&mut learner, &train, |row| {
            let (step, unit) = (row.step as usize, Some("steps".to_owned()));
            let progress = Progress { items_processed: step, items_total, unit };
            let item = TrainingItem::new(Stepped(row), progress, Some(step), None);
            send(LearnerEvent::ProcessedItem(item));
            stop.fetch_or(interrupter.should_stop(), Ordering::Relaxed);
        });
        send(LearnerEvent::EndSplit(1));
        (learner.model(), event_processor)
    }
}

impl Training {
    fn run(
        &mut self,
        learner: &mut Learner<Model>,
        train: &Loader,
        mut show: impl FnMut(StepRow),
    ) -> Result<(), Error> {
        let model = learner.model();
        let outcome = loop {
            let Err(error) = self.take_steps(learner, train, &mut show) else { break Ok(()) };
            if let Err(error) = self.session.roll_back(&model, error) {
                break Err(error);
            }
        };
        let end = |it: &mut Box<dyn Observer>| {
            it.at_end(&mut self.session, &model, outcome.as_ref().err())
        };
        let ended = self.observers.iter_mut().map(end).fold(Ok(()), Result::and);
        outcome.and(ended)
    }

    fn take_steps(
        &mut self,
        learner: &mut Learner<Model>,
        train: &Loader,
        mut show: impl FnMut(StepRow),
    ) -> Result<(), Error> {
        let (model, first) = (learner.model(), self.session.at.step);
        // Each round takes the steps up to the next that are to be passed over.
        loop {
            let rest = train.slice(self.session.at.step as usize, train.num_items());
            let mut steps = rest.iter();
            loop {
                if self.pause(&model, first)? {
                    return Ok(());
                } else if self.session.pass_over() {
                    break;
                }
                let started = Instant::now();
                model.profiler().begin_step(self.session.at.step + 1);
                model.profiler().enter(Phase::Data);
                let step = steps.next().expect("the run pauses for good after its last step");
                let step =
                    self.session.groups.agree(step.map_err(|it| Error::Sample(it.to_string())))?;
                let row = self.step(learner, step, started)?;
                self.session.bar.set_message(status(&row));
                show(row);
            }
        }
    }

    fn step(
        &mut self,
        learner: &mut Learner<Model>,
        step: Step,
        started: Instant,
    ) -> Result<StepRow, Error> {
        let model = &learner.model();
        let inputs = step.micro_batches.iter().map(|it| it.inputs.shape().num_elements() as f64);
        let tokens = self.session.groups.replicas.sum_numbers(&[inputs.sum()])[0];
        self.tell(|observer, session| observer.before_step(session, model, &step))?;
        let output = learner.train_step(step.clone());
        learner.optimizer_step(output.grads);
        let report = model.take_report()?;
        let rewards = self.session.mean_rewards(model.take_rewards())?;
        model.profiler().leave()?;
        model.trainer().take_warning().into_iter().for_each(|it| self.session.note(it));

        let grad_norm = match report.outcome {
            StepOutcome::Applied { gradient_norm, copied } => {
                debug_assert_eq!(copied, 0, "something still refers to the weights or the state");
                Some(gradient_norm)
            }
            StepOutcome::Skipped { .. } => None,
        };
        let (Session { at, logs, is_loss_finite, .. }, elapsed) =
            (&mut self.session, started.elapsed());
        let skips = if grad_norm.is_some() { 0 } else { at.skips_in_a_row.saturating_add(1) };
        (at.step, at.skips_in_a_row, *is_loss_finite) =
            (step.number, skips, report.loss.is_finite());
        let next_loss_scale = model.trainer().optimizer.scaler().scale();
        let mut row = StepRow {
            loss: report.loss,
            rewards,
            loss_scale: report.loss_scale,
            grad_norm,
            skipped: grad_norm.is_none(),
            updated_before_skip: report.updated_before_skip,
            tokens_per_s: tokens / elapsed.as_secs_f64(),
            elapsed,
            next_lr: model.rate(),
            next_loss_scale,
            valid_loss_before: logs.evaluation(HeldOut::Validation),
            ..output.item.0
        };
        model.profiler().end_step(&model.trainer(), &mut row);
        let taken = Taken { step, row, report };
        self.tell(|observer, session| observer.after_step(session, model, &taken))?;
        Ok(taken.row)
    }

    /// Returns whether the run ends here. A run that resumes at step `first` pauses there too, in case
    /// it had died between saving and evaluating.
    fn pause(&mut self, model: &Model, first: u64) -> Result<bool, Error> {
        let (step, steps) = (self.session.at.step, self.session.run.steps);
        let is_last = step >= steps.train;
        let mut pause = Pause {
            has_stepped: step > first,
            is_last,
            exits: step > first && self.session.exits_at(step),
            validates: is_last || step > 0 && step.is_multiple_of(steps.eval_interval),
            logs: step.is_multiple_of(steps.log_interval),
            stops: false,
        };
        self.tell(|observer, session| observer.at_pause(session, model, pause))?;
        if mem::take(&mut self.session.stops_early) {
            // Only the validation has shown this to be the last pause, so the rest of one follows.
            pause.is_last = true;
            let rest = Pause { validates: false, ..pause };
            self.tell(|observer, session| observer.at_pause(session, model, rest))?;
        }
        pause.stops = self.session.is_asked_to_stop();
        self.tell(|observer, session| observer.after_pause(session, model, pause))?;
        Ok(pause.ends())
    }

    fn tell(
        &mut self,
        mut moment: impl FnMut(&mut dyn Observer, &mut Session) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.observers.iter_mut().try_for_each(|it| moment(&mut **it, &mut self.session))
    }
}

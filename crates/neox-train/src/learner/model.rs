//! The model that the Learner steps.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::{ExecutionError, Tensor};
use burn::train::metric::Adaptor;
use burn::train::{InferenceStep, ItemLazy, TrainOutput, TrainStep};
use burn_lowbit::StepReport;
use burn_lowbit::optim::GradientSums;
use neox_config::{Schedule, Update};
use neox_metrics::{Phase, StepRow};
use neox_model::{Scored, TokenBatch};

use crate::figures::Figures;
use crate::loader::Step;
use crate::profiler::Profiler;
use crate::{Error, Trainer};

/// A handle to a [`Trainer`]. The Learner clones its model around every update, which would otherwise
/// force a copy of each weight.
#[derive(Module, Debug)]
pub(crate) struct Model {
    /// Tells the Learner which device it is on.
    marker: Tensor<1>,
    #[module(skip)]
    shared: Arc<Shared>,
}

struct Shared {
    /// Empty during an update or a rollback, and after one that has failed.
    trainer: Mutex<Option<Trainer>>,
    /// From a step's pass to its update. Burn's own gradients have no loss scale and no shards.
    gradients: Mutex<Option<GradientSums>>,
    /// Those of the step under way, if TensorBoard is on.
    figures: Mutex<Option<Figures>>,
    /// Those of the last pass's pairs, which stay on the device until the update has waited for it.
    rewards: Mutex<Vec<Tensor<1>>>,
    /// That of the last update, which Burn gives no way to return.
    report: Mutex<Option<Result<StepReport, Error>>>,
    profiler: Mutex<Profiler>,
    /// It goes by updates, and Burn's by steps, skipped or not.
    rates: Schedule,
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.trainer.fmt(f)
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Model {
    pub fn new(trainer: Trainer, profiler: Profiler, rates: Schedule) -> Self {
        let marker = Tensor::empty([1], &trainer.model.devices()[0]);
        let (trainer, profiler) = (Mutex::new(Some(trainer)), Mutex::new(profiler));
        let (gradients, figures, rewards, report) = Default::default();
        Self {
            marker,
            shared: Arc::new(Shared {
                trainer,
                gradients,
                figures,
                rewards,
                report,
                profiler,
                rates,
            }),
        }
    }

    pub fn trainer(&self) -> impl Deref<Target = Trainer> {
        struct Present<'a>(MutexGuard<'a, Option<Trainer>>);

        impl Deref for Present<'_> {
            type Target = Trainer;

            fn deref(&self) -> &Trainer {
                self.0.as_ref().expect("the run has not failed")
            }
        }

        Present(self.slot())
    }

    pub fn slot(&self) -> MutexGuard<'_, Option<Trainer>> {
        lock(&self.shared.trainer)
    }

    pub fn figures(&self) -> MutexGuard<'_, Option<Figures>> {
        lock(&self.shared.figures)
    }

    pub fn profiler(&self) -> MutexGuard<'_, Profiler> {
        lock(&self.shared.profiler)
    }

    pub fn take_rewards(&self) -> Vec<Tensor<1>> {
        std::mem::take(&mut lock(&self.shared.rewards))
    }

    pub fn take_report(&self) -> Result<StepReport, Error> {
        lock(&self.shared.report).take().expect("there has been an update")
    }

    fn take_trainer(&self) -> Trainer {
        self.slot().take().expect("the run has not failed")
    }

    fn put_back(&self, updated: Result<(Trainer, StepReport), Error>) {
        let report = updated.map(|(trainer, report)| {
            *self.slot() = Some(trainer);
            report
        });
        *lock(&self.shared.report) = Some(report);
    }

    /// That of the next update.
    pub fn rate(&self) -> f64 {
        self.shared.rates.rate(self.trainer().optimizer.updates())
    }
}

/// A step's row, for Burn's metrics.
pub(crate) struct Stepped(pub StepRow);

/// Each micro batch's mean loss, and how many targets or pairs that is over. Only a rank that runs the
/// head has any.
pub(crate) struct Losses(pub Vec<(Scored, usize)>);

impl TrainStep for Model {
    type Input = Step;
    type Output = Stepped;

    fn step(&self, Step { number, micro_batches }: Step) -> TrainOutput<Stepped> {
        let lr = self.rate();
        let update = self.trainer().update;
        let (enter, mut figures) = (|phase| self.profiler().enter(phase), self.figures());
        let rewards = match update {
            Update::AfterBackward => {
                let trainer = self.trainer();
                let (mut gradients, rewards) = trainer.pass(number, &micro_batches, enter);
                enter(Phase::Optimizer);
                if let Some(figures) = &mut *figures {
                    gradients.finish(&trainer.model);
                    gradients.visit(&trainer.model, figures);
                }
                *lock(&self.shared.gradients) = Some(gradients);
                rewards
            }
            Update::InBackward => {
                let (trainer, figures) = (self.take_trainer(), figures.as_mut());
                let (updated, rewards) =
                    trainer.step_in_backward(number, lr, &micro_batches, figures, enter);
                self.put_back(updated);
                rewards
            }
        };
        *lock(&self.shared.rewards) = rewards;
        let item = Stepped(StepRow { step: number, lr, ..StepRow::default() });
        TrainOutput { grads: GradientsParams::new(), item }
    }

    /// A step in the backward pass has left nothing to do.
    fn optimize(self, _: &mut ModuleOptimizer, _: ModuleLearningRate, _: GradientsParams) -> Self {
        if let Some(gradients) = lock(&self.shared.gradients).take() {
            let lr = self.rate();
            self.put_back(self.take_trainer().update(lr, gradients));
        }
        self
    }
}

impl InferenceStep for Model {
    type Input = Step;
    type Output = Losses;

    fn step(&self, step: Step) -> Losses {
        let (trainer, batches) = (self.trainer(), &step.micro_batches);
        let scores = trainer.model.score_all(trainer.executor(), batches);
        Losses(scores.into_iter().zip(batches.iter().map(TokenBatch::counted)).collect())
    }
}

impl Adaptor<StepRow> for Stepped {
    fn adapt(&self) -> StepRow {
        self.0.clone()
    }
}

impl ItemLazy for Stepped {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(self)
    }
}

impl ItemLazy for Losses {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(self)
    }
}

//! The model that the `Learner` is given.

use std::fmt;

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::store::{ModuleRecord, RecordError};
use burn::tensor::{Device, Tensor};
use burn::train::{InferenceStep, ItemLazy, TrainOutput, TrainStep};

use super::training::{Shared, Training};
use super::{loading, records};
use crate::monitor::{Reading, Warning};
use crate::optim::saved::HEADER;
use crate::{Error, Failed, StepOutcome};

/// Takes the place of Burn's `TrainStep`. It stops short of the backward pass, because the loss
/// has to be scaled first.
pub trait LossStep {
    /// A batch.
    type Input: Send + 'static;
    /// What the metrics read.
    type Output: ItemLazy + 'static;

    /// The batch's mean loss, and the item for the metrics.
    fn step(&self, item: Self::Input) -> (Tensor<1>, Self::Output);
}

/// A model under Burn's `Learner`; made by [`LowbitConfig::learner`](crate::LowbitConfig::learner).
///
/// As a module it is just the model inside: parameter paths and records are the same.
#[derive(Clone)]
pub struct LowbitModel<M> {
    model: M,
    shared: Shared,
    /// The steps that this copy of the weights has been through.
    steps: u64,
    /// Whether it has been loaded from a record since the last of them.
    loaded: bool,
}

impl<M> LowbitModel<M> {
    pub(super) fn new(model: M, shared: Shared) -> Self {
        Self { model, shared, steps: 0, loaded: false }
    }

    /// The model, in the precision that it was trained in.
    ///
    /// # Errors
    /// The error that stopped training, if one did: a checkpoint that does not fit or could not be
    /// written, say, or a data set that could not be read. A stop that was asked for is no error.
    pub fn into_inner(self) -> Result<M, Failed<M>> {
        let training = self.shared.lock();
        match training.error.clone().or_else(|| training.learner_error()) {
            None => Ok(self.model),
            Some(error) => Err(Failed::new(error, self.model)),
        }
    }

    /// How many steps were not skipped.
    pub fn updates(&self) -> u64 {
        self.shared.lock().optimizer.updates()
    }

    /// What the next loss will be multiplied by.
    pub fn loss_scale(&self) -> f64 {
        self.shared.lock().optimizer.scaler().scale()
    }

    /// The latest reading of the [monitor](crate::LowbitConfig::monitor).
    pub fn reading(&self) -> Option<Reading> {
        self.shared.lock().reading.clone()
    }

    /// What it has warned of in this process. Each warning also goes to the log.
    pub fn warnings(&self) -> Vec<Warning> {
        self.shared.lock().warnings.clone()
    }

    fn with(self, change: impl FnOnce(M) -> M) -> Self {
        Self { model: change(self.model), ..self }
    }
}

impl Training {
    /// `steps` and `loaded` are the model's.
    fn check_ready(&mut self, steps: u64, loaded: bool) -> Result<(), Error> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        if loaded && !self.state_loaded {
            let problem = "is missing: weights were loaded without it; to start afresh from them, \
                           load them into the model before calling `learner`";
            return Err(Error::state(HEADER, problem));
        }
        if steps != self.steps {
            let problem = "another clone of this Learner has stepped its optimizer: make a Learner \
                           for each run, and use the multi-device strategy in place of DDP";
            return Err(Error::Misuse(problem.into()));
        }
        self.state_loaded = false;
        Ok(())
    }

    fn step<M: Module>(&mut self, model: M, grads: GradientsParams) -> Result<M, Failed<M>> {
        let (mut gradients, mut schedule) = (self.optimizer.begin_step(1), self.schedule.clone());
        gradients.sums = grads;
        let (model, report) = self.optimizer.step(schedule.step(), model, gradients)?;
        self.steps += 1;
        match report.outcome {
            StepOutcome::Applied { .. } => self.schedule = schedule,
            StepOutcome::Skipped { parameter } => log::warn!(
                "Step skipped: the gradient of `{parameter}` is not finite at loss scale {}",
                report.loss_scale
            ),
        }
        self.reading = report.reading.or(self.reading.take());
        report.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        self.warnings.extend(report.warnings);
        Ok(model)
    }
}

impl<M: Module + LossStep> TrainStep for LowbitModel<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: M::Input) -> TrainOutput<M::Output> {
        let (loss, item) = self.model.step(item);
        let mut gradients = self.shared.lock().optimizer.begin_part();
        gradients.backward(&self.model, loss);
        TrainOutput { grads: gradients.sums, item }
    }

    fn optimize(
        self,
        handle: &mut ModuleOptimizer,
        _shown: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        let Self { model, shared, steps, loaded } = self;
        let mut training = shared.lock();
        let stepped = match training.check_ready(steps, loaded) {
            Ok(()) => training.step(model, grads),
            Err(error) => Err(Failed::new(error, model)),
        };
        let model = stepped.unwrap_or_else(|Failed { error, module }| {
            training.fail(error);
            *module
        });
        drop(training);
        // Loading a record may have removed the dummy.
        records::enrol(handle);
        Self { model, shared, steps: steps + 1, loaded: false }
    }

    fn optimize_multi(
        self,
        handle: &mut ModuleOptimizer,
        shown: ModuleLearningRate,
        grads: MultiGradientsParams,
    ) -> Self {
        let mut gather = Gather { from: grads, into: GradientsParams::new() };
        self.model.visit(&mut gather);
        self.optimize(handle, shown, gather.into)
    }
}

/// Combines each parameter's gradients from several devices.
struct Gather {
    from: MultiGradientsParams,
    into: GradientsParams,
}

impl ModuleVisitor for Gather {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some((grad, _)) = self.from.remove::<D>(param.id) {
            self.into.register(param.id, grad);
        }
    }
}

impl<M: InferenceStep> InferenceStep for LowbitModel<M> {
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, item: M::Input) -> M::Output {
        self.model.step(item)
    }
}

impl<M: Module> Module for LowbitModel<M> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.model.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.with(|model| model.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.with(|model| model.to_device(device))
    }

    fn train(self) -> Self {
        self.with(M::train)
    }

    fn valid(&self) -> Self {
        Self { model: self.model.valid(), shared: self.shared.clone(), ..*self }
    }

    fn materialize(self) -> Self {
        self.with(M::materialize)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.model.visit(visitor);
    }

    fn map<T: ModuleMapper>(self, mapper: &mut T) -> Self {
        self.with(|model| model.map(mapper))
    }

    fn try_load_record(self, record: ModuleRecord) -> Result<Self, RecordError> {
        let model = loading::load(self.model, record, &self.shared.lock().optimizer)?;
        Ok(Self { model, loaded: true, ..self })
    }

    /// Stops training where Burn's own would panic.
    fn load_record(self, record: ModuleRecord) -> Self {
        self.clone().try_load_record(record).unwrap_or_else(|error| {
            let problem = format!("the checkpoint does not fit the model: {error}");
            self.shared.lock().fail(Error::Misuse(problem));
            self
        })
    }
}

impl<M: fmt::Debug> fmt::Debug for LowbitModel<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LowbitModel").field(&self.model).finish()
    }
}

impl<M: fmt::Display> fmt::Display for LowbitModel<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.model.fmt(f)
    }
}

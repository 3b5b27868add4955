//! The adapter for Burn's stock `Learner`.
//!
//! The `Learner` steps one tensor at a time through its optimizer, and advances its schedule
//! whether or not a step counts. Neither will do for a global norm or a skipped step. So the model,
//! the optimizer and the scheduler that it is given are three handles to one [`Lowbit`](crate::Lowbit): the model
//! steps it, and the other two save and load it.

mod loading;
mod model;
mod records;
mod training;

use std::sync::{Arc, Mutex};

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::train::{InferenceStep, Interrupter, Learner};

use crate::{Error, LowbitConfig};
pub use model::{LossStep, LowbitModel};
use training::{Shared, Training};

impl LowbitConfig {
    /// Burn's stock `Learner` for `model`, with this optimizer. Pass it to
    /// `SupervisedTraining::launch`, and take the result from [`LowbitModel::into_inner`].
    ///
    /// `scheduler` is any of Burn's, or a constant rate; it waits on skipped steps. `interrupter`
    /// is that of the `SupervisedTraining`, which an error stops through it.
    ///
    /// Burn's checkpointer saves and loads everything, the loss scale too. Its model file holds
    /// just `model`'s own parameters, under their own paths.
    ///
    /// ```
    /// use burn::module::Module;
    /// use burn::nn::{Linear, LinearConfig};
    /// use burn::tensor::{DType, Device, Tensor};
    /// # use burn::train::{InferenceStep, Interrupter};
    /// use burn_lowbit::{AdamWConfig, LossStep, LowbitConfig, Precision};
    ///
    /// #[derive(Module, Debug)]
    /// struct Model {
    ///     linear: Linear,
    /// }
    ///
    /// impl LossStep for Model {
    ///     type Input = Tensor<2>;
    ///     type Output = ();
    ///
    ///     fn step(&self, x: Tensor<2>) -> (Tensor<1>, ()) {
    ///         (self.linear.forward(x.cast(DType::F16)).cast(DType::F32).square().mean(), ())
    ///     }
    /// }
    /// # impl InferenceStep for Model {
    /// #     type Input = ();
    /// #     type Output = ();
    /// #     fn step(&self, (): ()) {}
    /// # }
    ///
    /// let device = Device::flex().autodiff();
    /// let model = Model { linear: LinearConfig::new(64, 64).init(&device) };
    /// let config = LowbitConfig::new(AdamWConfig::new()).with_precision(Precision::Fp16);
    /// # let interrupter = Interrupter::new();
    /// // With `interrupter = training.interrupter()`:
    /// let mut learner = config.learner(model, 1e-3, interrupter)?;
    ///
    /// // What `SupervisedTraining::launch` does with each batch:
    /// let output = learner.train_step(Tensor::ones([8, 64], &device));
    /// learner.lr_step();
    /// learner.optimizer_step(output.grads);
    ///
    /// assert_eq!(learner.model().updates(), 1);
    /// let trained: Model = learner.model().into_inner()?;
    /// # Ok::<(), burn_lowbit::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`init`](Self::init).
    ///
    /// # Panics
    /// The `Learner` does, if it is not stopped by `interrupter` and saves a checkpoint after an error.
    /// It would otherwise go on to delete the good ones.
    pub fn learner<M>(
        &self,
        model: M,
        scheduler: impl Into<ModuleLrScheduler>,
        interrupter: Interrupter,
    ) -> Result<Learner<LowbitModel<M>>, Error>
    where
        M: Module + LossStep + InferenceStep + std::fmt::Display + 'static,
    {
        let (model, optimizer) = self.init(model)?;
        let shared = Shared(Arc::new(Mutex::new(Training {
            optimizer,
            schedule: scheduler.into(),
            interrupter,
            steps: 0,
            state_loaded: false,
            error: None,
            learner_error: None,
            reading: None,
            warnings: Vec::new(),
        })));
        let (optimizer, scheduler) = records::handles(&shared);
        Ok(Learner::new(LowbitModel::new(model, shared), optimizer, scheduler))
    }
}

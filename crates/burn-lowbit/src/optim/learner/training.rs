//! What the three handles share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::train::Interrupter;

use crate::monitor::{Reading, Warning};
use crate::{Error, Lowbit};

#[derive(Clone)]
pub struct Shared(pub Arc<Mutex<Training>>);

pub struct Training {
    pub optimizer: Lowbit,
    /// Advanced only by steps that count.
    pub schedule: ModuleLrScheduler,
    pub interrupter: Interrupter,
    /// Steps tried, which shows up a clone of the model that has missed some.
    pub steps: u64,
    /// Whether the checkpointer has loaded state since the last step.
    pub state_loaded: bool,
    /// The first thing that went wrong. Burn's traits cannot return it.
    pub error: Option<Error>,
    /// Burn's own, as the interrupter had it when the `Learner` was dropped.
    pub learner_error: Option<Error>,
    /// The monitor's latest.
    pub reading: Option<Reading>,
    pub warnings: Vec<Warning>,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Training> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Training {
    /// What has stopped the `Learner` on its own side.
    pub fn learner_error(&self) -> Option<Error> {
        let present = || Some(Error::Learner(self.interrupter.error()?.to_string()));
        self.learner_error.clone().or_else(present)
    }

    pub fn fail(&mut self, error: Error) {
        if self.error.is_none() {
            log::error!("Training stops: {error}");
            self.interrupter.stop(Some(&error.to_string()));
            self.error = Some(error);
        }
    }
}

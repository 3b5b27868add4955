//! Training under Burn's Learner, with its events, renderers and interrupter.

mod dashboard;
mod model;
mod progress;
mod strategy;

use std::sync::{Arc, Mutex};

use burn::train::renderer::tui::TuiMetricsRendererWrapper;
use burn::train::{Learner, SupervisedTraining, TrainingStrategy};

use crate::Error;
use crate::loader::Loader;
use model::lock;
use progress::{BarRenderer, NoEpochLogs};
use strategy::BySteps;

pub(crate) use model::{Losses, Model};
pub(crate) use progress::bar;
pub(crate) use strategy::Training;

/// Trains `model` to the end of its run, under Burn's dashboard or else the progress bar.
pub(crate) fn launch(
    training: Training,
    model: Model,
    [train, valid]: [Loader; 2],
    with_dashboard: bool,
) -> Result<(), Error> {
    // The model has its own optimizer and schedule; Burn's sees one tensor at a time.
    let learner = Learner::new(model, burn::optim::SgdConfig::new().init(), 0.0);
    let bar = training.session.bar.clone();
    let strategy =
        Arc::new(BySteps { training: Mutex::new(training), outcome: Mutex::new(Ok(())) });
    // The folder is for Burn's own logs and checkpoints, which are all off.
    let training = SupervisedTraining::new("", train, valid)
        .with_training_strategy(TrainingStrategy::Custom(strategy.clone()))
        .with_application_logger(None)
        .with_metric_logger(NoEpochLogs);
    let training = if with_dashboard {
        let renderer = TuiMetricsRendererWrapper::new(training.interrupter(), None);
        let add = SupervisedTraining::metric_train_numeric;
        dashboard::curves().into_iter().fold(training, add).renderer(Box::new(renderer))
    } else {
        training.renderer(Box::new(BarRenderer(bar)))
    };
    let failure = dashboard::unless_aborted(|| training.launch(learner).error)?;
    std::mem::replace(&mut *lock(&strategy.outcome), Ok(()))?;
    failure.map_or(Ok(()), |error| Err(Error::Progress(error.to_string())))
}

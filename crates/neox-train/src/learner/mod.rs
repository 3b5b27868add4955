//! Training under Burn's Learner, with its events, renderers and interrupter.

mod dashboard;
mod launch;
mod model;
mod progress;
mod strategy;

pub(crate) use launch::launch;
pub(crate) use model::{Losses, Model};
pub(crate) use progress::bar;
pub(crate) use strategy::Training;

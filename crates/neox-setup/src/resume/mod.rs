//! Whether a run may go on from a checkpoint, and what the user should know if it does.

mod data;
mod reference;
mod settings;

use neox_config::Run;
use neox_store::Checkpoint;

pub(crate) use reference::stored_reference;
pub(crate) use settings::{describe_run, reconcile};

/// A line for a run that goes on from `checkpoint` with an optimizer of so many `updates`, if it has
/// no steps left, or they will not train at the rate that the config names.
pub fn outlook(run: &Run, checkpoint: &Checkpoint, updates: u64) -> Option<String> {
    let (step, steps) = (checkpoint.position().step, run.steps.train);
    // A longer run picks its schedule up where the decay has all but ended, and so learns little.
    let afresh = format!(
        "to train on with a new warm-up and decay, give --from {} and another --out",
        checkpoint.folder.display()
    );
    if step >= steps {
        return Some(format!("all {step} steps are done; {afresh}"));
    }
    let (schedule, before) = (run.schedule, checkpoint.description().schedule);
    let rate = schedule.rate(updates);
    let is_extended = schedule.decay_steps != before.decay_steps || step >= schedule.decay_steps;
    if rate == 0.0 && schedule.lr > 0.0 {
        Some(format!(
            "the learning rate has decayed to 0, so further steps change no weight; {afresh}"
        ))
    } else if is_extended && updates as f64 > schedule.warmup_steps && rate < schedule.lr {
        Some(format!(
            "the remaining {} steps start at a learning rate of {rate:.2e}, {:.1}% of the peak; {afresh}",
            steps - step,
            100.0 * rate / schedule.lr,
        ))
    } else {
        None
    }
}

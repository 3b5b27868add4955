//! When to save, and how to resume.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use crate::reader::{Bounds, Reader, as_whole};
use crate::{Checkpoints, Error, ScheduleChange};

const FACTOR: &str = "checkpoint_factor";

const ROLLING_SECONDS: f64 = 600.0;

/// Bounds the work for a logarithmic factor that is barely above 1.
const MAX_POWERS: usize = 1_000_000;

pub(super) fn read(
    keys: &mut Reader,
    train_steps: u64,
    resumes: bool,
) -> Result<Checkpoints, Error> {
    let save = keys.path("save")?;
    let on_schedule_change = keys.effective_if(resumes, on_schedule_change)?;
    keys.effective_if(save.is_some(), |keys| {
        let kept_steps = keys
            .parse("extra_save_iters", "a list of whole numbers", step_list)?
            .unwrap_or_default();
        let mut extra_steps = kept_steps.clone();
        let logarithmic = keys.choice("checkpoint_scale", &[("linear", false), ("log", true)])?;
        let interval = if logarithmic == Some(true) {
            extra_steps.extend(powers(keys, train_steps)?);
            None
        } else {
            keys.whole(FACTOR, 0..=u64::MAX)?.filter(|&n| n > 0)
        };
        let seconds =
            keys.number("checkpoint_seconds", Bounds::NonNegative)?.unwrap_or(ROLLING_SECONDS);
        Ok(Checkpoints {
            save,
            interval,
            extra_steps: Vec::from_iter(extra_steps),
            kept_steps: Vec::from_iter(kept_steps),
            rolling_interval: Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds > 0.0),
            keep_last: keys.size("keep_last_n_checkpoints")?,
            keeps_optimizer: !keys.flag("no_save_optim")?,
            on_schedule_change,
        })
    })
}

fn step_list(value: &Value) -> Option<BTreeSet<u64>> {
    value.as_array()?.iter().map(as_whole).collect()
}

/// The whole parts of 1, f, f², ... within the run, by repeated multiplication as upstream.
fn powers(keys: &mut Reader, train_steps: u64) -> Result<Vec<u64>, Error> {
    let factor = keys
        .parse(FACTOR, "a number above 1 on a log scale", |value| {
            value.as_f64().filter(|&factor| factor > 1.0)
        })?
        .ok_or_else(|| keys.missing(FACTOR))?;
    let steps: Vec<_> = std::iter::successors(Some(1.0), |power| Some(power * factor))
        .map(|power: f64| power as u64)
        .take_while(|&step| step <= train_steps)
        .take(MAX_POWERS)
        .collect();
    if steps.len() == MAX_POWERS {
        return Err(keys.error(FACTOR, format!("{factor} is too close to 1 for a log scale")));
    }
    Ok(steps)
}

fn on_schedule_change(keys: &mut Reader) -> Result<ScheduleChange, Error> {
    const CONFIG: &str = "override_lr_scheduler";
    const CHECKPOINT: &str = "use_checkpoint_lr_scheduler";
    match (keys.flag(CONFIG)?, keys.flag(CHECKPOINT)?) {
        (false, false) => Ok(ScheduleChange::Refuse),
        (true, false) => Ok(ScheduleChange::UseConfig),
        (false, true) => Ok(ScheduleChange::UseCheckpoint),
        (true, true) => {
            let problem = format!("cannot be combined with {}", keys.config.origin(CONFIG));
            Err(keys.error(CHECKPOINT, problem))
        }
    }
}

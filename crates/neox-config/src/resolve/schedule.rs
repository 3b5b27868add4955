//! The learning-rate schedule.

use lowbit_spec::rules::RuleConfig;

use crate::reader::{Bounds, Reader};
use crate::{Decay, Error, Model, Schedule};

const LR: &str = "optimizer.params.lr";
const BY_WIDTH: &str = "lr_times_width";

pub(super) fn read(
    keys: &mut Reader,
    rule: RuleConfig,
    model: &Model,
    train_steps: u64,
) -> Result<Schedule, Error> {
    let own = keys.number(LR, Bounds::NonNegative)?;
    let by_width =
        keys.effective_if(own.is_none(), |keys| keys.number(BY_WIDTH, Bounds::NonNegative))?;
    let lr = own.or(by_width.map(|it| it / model.hidden as f64)).unwrap_or(rule.facts().lr);
    let min_lr = keys.number("min_lr", Bounds::NonNegative)?.unwrap_or(0.0);
    if min_lr > lr {
        let key = if own.is_none() && by_width.is_some() { BY_WIDTH } else { LR };
        return Err(keys.conflict("min_lr", format!("{min_lr} is above the rate {lr}"), key));
    }
    let decay_steps = decay_steps(keys, train_steps)?.max(1);
    let warmup = keys.number("warmup", Bounds::Fraction)?.unwrap_or(0.01);
    let styles = [
        ("constant", Decay::Constant),
        ("linear", Decay::Linear),
        ("cosine", Decay::Cosine),
        ("exponential", Decay::Exponential),
    ];
    Ok(Schedule {
        lr,
        min_lr,
        warmup_steps: warmup * decay_steps as f64,
        decay_steps,
        decay: keys.choice("lr_decay_style", &styles)?.unwrap_or(Decay::Linear),
    })
}

fn decay_steps(keys: &mut Reader, train_steps: u64) -> Result<u64, Error> {
    if let Some(steps) = keys.whole("lr_decay_iters", 0..=u64::MAX)? {
        return Ok(steps);
    }
    let fraction = keys.number("lr_decay_fraction", Bounds::NonNegative)?;
    Ok(fraction.map_or(train_steps, |fraction| (train_steps as f64 * fraction) as u64))
}

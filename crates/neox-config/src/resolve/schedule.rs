//! The learning-rate schedule.

use lowbit_spec::rules::RuleConfig;

use crate::reader::{Bounds, Reader};
use crate::{Config, Decay, Error, Model, Schedule};

const LR: &str = "optimizer.params.lr";
/// Adam moves each weight by about the rate, so a layer's output moves in proportion to its width.
/// Narrower models than this did not bear a higher rate.
const BASE_WIDTH: f64 = 1024.0;
const BY_WIDTH: &str = "base_lr";
const FOR_TEXT: &str = "base_lr_for_text";

impl Config {
    /// The key that gives the peak learning rate.
    pub fn rate_key(&self) -> &'static str {
        let applies =
            |key: &&str| self.is_set(key) && (*key != FOR_TEXT || self.survey.is_plain_text);
        [LR, FOR_TEXT, BY_WIDTH].into_iter().find(applies).unwrap_or(LR)
    }
}

pub(super) fn read(
    keys: &mut Reader,
    rule: RuleConfig,
    model: &Model,
    train_steps: u64,
) -> Result<Schedule, Error> {
    let chosen = keys.config.rate_key();
    let mut lr = rule.facts().lr;
    for key in [LR, BY_WIDTH, FOR_TEXT] {
        let divisor = if key == LR { 1.0 } else { (model.hidden as f64 / BASE_WIDTH).max(1.0) };
        let number =
            keys.effective_if(key == chosen, |keys| keys.number(key, Bounds::NonNegative))?;
        lr = number.filter(|_| key == chosen).map_or(lr, |number| number / divisor);
    }
    let min_lr = keys.number("min_lr", Bounds::NonNegative)?.unwrap_or(0.0);
    if min_lr > lr {
        return Err(keys.conflict("min_lr", format!("{min_lr} is above the rate {lr}"), chosen));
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

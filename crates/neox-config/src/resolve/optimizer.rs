//! Adam's settings and the learning-rate schedule.

use crate::reader::{Bounds, Reader};
use crate::{Decay, Error, Optimizer, OptimizerState, Schedule};

pub(super) fn read(keys: &mut Reader, fp32_gradients: bool) -> Result<Optimizer, Error> {
    if keys.config.get("optimizer").is_none() {
        return Err(keys.missing("optimizer"));
    }
    let clip_norm = keys.number("gradient_clipping", Bounds::NonNegative)?.unwrap_or(1.0);
    Ok(Optimizer {
        betas: keys.pair("optimizer.params.betas", Bounds::BelowOne)?.unwrap_or([0.9, 0.999]),
        epsilon: keys.number("optimizer.params.eps", Bounds::Positive)?.unwrap_or(1e-8),
        weight_decay: keys.number("weight_decay", Bounds::NonNegative)?.unwrap_or(0.1),
        clip_norm: (clip_norm > 0.0).then_some(clip_norm),
        state: state(keys)?,
        fp32_gradients,
    })
}

fn state(keys: &mut Reader) -> Result<OptimizerState, Error> {
    let states = [("8bit", OptimizerState::Bits8), ("32bit", OptimizerState::Bits32)];
    let named = keys.choice("quantization.state", &states)?;
    let bnb = keys.effective_if(named.is_none(), |keys| keys.flag("use_bnb_optimizer"))?;
    Ok(named.unwrap_or(if bnb { OptimizerState::Bits8 } else { OptimizerState::Bits32 }))
}

pub(super) fn schedule(keys: &mut Reader, train_steps: u64) -> Result<Schedule, Error> {
    const LR: &str = "optimizer.params.lr";
    let lr = keys.number(LR, Bounds::NonNegative)?.unwrap_or(1e-3);
    let min_lr = keys.number("min_lr", Bounds::NonNegative)?.unwrap_or(0.0);
    if min_lr > lr {
        let problem = format!("{min_lr} is above the rate {lr}, from {}", keys.config.origin(LR));
        return Err(keys.error("min_lr", problem));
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

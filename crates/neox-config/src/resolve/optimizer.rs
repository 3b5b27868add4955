//! The optimizer: its rule, weight decay and clipping, and the formats of state and weights.

use super::precision::weight_format;
use super::{groups, rule};
use crate::reader::{Bounds, Reader, as_whole};
use crate::{
    Error, Optimizer, Precision, RuleConfig, SecondMoment, StateFormat, Update, WeightFormat,
};

const UPDATES: &[(&str, Update)] =
    &[("after_backward", Update::AfterBackward), ("in_backward", Update::InBackward)];

pub(super) fn read(
    keys: &mut Reader,
    precision: Precision,
    fp32_gradients: bool,
) -> Result<Optimizer, Error> {
    let rule = rule::read(keys)?;
    let clip_norm = keys.number("gradient_clipping", Bounds::NonNegative)?.unwrap_or(1.0);
    let state = state(keys)?;
    let groups = groups::read(keys, precision, rule.weight_decay())?;
    let mut states = groups.iter().filter_map(|group| group.state).chain([state]);
    let quantized = states.any(|state| state != StateFormat::Float32);
    let (weights, second_moment) = (weights(keys, precision)?, second_moment(keys, rule)?);
    let goes_by_rows = weights == WeightFormat::Int8 || second_moment == SecondMoment::Factored;
    let optimizer = Optimizer {
        rule,
        clip_norm: (clip_norm > 0.0).then_some(clip_norm),
        state,
        second_moment,
        block_size: keys.effective_if(quantized, block_size)?,
        min_quantized_size: keys.effective_if(quantized || goes_by_rows, min_quantized_size)?,
        weights,
        groups,
        fp32_gradients,
        update: keys.choice("quantization.update", UPDATES)?.unwrap_or_default(),
    };
    groups::report_idle_weights(keys, &optimizer, precision);
    Ok(optimizer)
}

fn state(keys: &mut Reader) -> Result<StateFormat, Error> {
    let named = keys.choice("quantization.state", StateFormat::ALL)?;
    let bnb = keys.effective_if(named.is_none(), |keys| keys.flag("use_bnb_optimizer"))?;
    Ok(named.unwrap_or(if bnb { StateFormat::LogSpan8 } else { StateFormat::Float32 }))
}

fn second_moment(keys: &mut Reader, rule: RuleConfig) -> Result<SecondMoment, Error> {
    const KEY: &str = "quantization.second_moment";
    let form = keys.choice(KEY, SecondMoment::ALL)?.unwrap_or_default();
    if !form.suits(rule) {
        let problem = format!(
            "only Adam with decoupled weight decay can be factored, and the rule is {}; add --set {KEY}=full",
            rule.name()
        );
        return Err(keys.error(KEY, problem));
    }
    Ok(form)
}

fn block_size(keys: &mut Reader) -> Result<usize, Error> {
    let size =
        keys.parse("quantization.block_size", "a power of two from 32 to 1024", |value| {
            let size = usize::try_from(as_whole(value)?).ok();
            size.filter(|size| size.is_power_of_two() && lowbit_spec::BLOCK_SIZES.contains(size))
        })?;
    Ok(size.unwrap_or(256))
}

fn min_quantized_size(keys: &mut Reader) -> Result<usize, Error> {
    let range = || 0..=usize::MAX as u64;
    let ours = keys.whole("quantization.min_size", range())?;
    let bnb = keys.effective_if(ours.is_none(), |keys| {
        keys.whole("optimizer.params.min_8bit_size", range())
    })?;
    Ok(ours.or(bnb).unwrap_or(4096) as usize)
}

fn weights(keys: &mut Reader, precision: Precision) -> Result<WeightFormat, Error> {
    const KEY: &str = "quantization.weights";
    let is_int8 = keys
        .config
        .get(KEY)
        .is_some_and(|name| weight_format(name, precision) == Ok(WeightFormat::Int8));
    let named = keys.effective_if(precision != Precision::Fp32 || is_int8, |keys| {
        keys.convert(KEY, |name| weight_format(name, precision))
    })?;
    Ok(named.unwrap_or(match precision {
        Precision::Fp32 => WeightFormat::Master,
        Precision::Fp16(_) => WeightFormat::Corrected,
        Precision::Bf16 => WeightFormat::Stochastic,
    }))
}

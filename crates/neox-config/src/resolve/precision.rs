//! The number format, the loss scale, and the formats of weights and gradients that suit it.

use serde_json::Value;

use crate::reader::{Bounds, Reader, choose};
use crate::{AutoPrecision, Error, LossScalerConfig, Precision, WeightFormat, dotted_keys};

const TYPE: &str = "fp16.type";

pub(super) fn read(keys: &mut Reader, notes: &mut Vec<String>) -> Result<Precision, Error> {
    let formats = [("fp16", fp16()), ("bfloat16", Precision::Bf16), ("fp32", Precision::Fp32)];
    let mut chosen = keys.choice("precision", &formats)?.map(|format| ("precision", format));
    let bf16_block = keys.flag("bf16.enabled")?.then_some(("bf16.enabled", Precision::Bf16));
    for (switch, format) in [fp16_block(keys, notes)?, bf16_block].into_iter().flatten() {
        let (key, earlier) = *chosen.get_or_insert((switch, format));
        if earlier != format {
            let other = keys.config.origin(switch);
            let off = if switch == TYPE { "null" } else { "false" };
            let problem = format!(
                "contradicts {other}; turn that off with --set {switch}={off}, or change this"
            );
            return Err(keys.error(key, problem));
        }
    }
    if keys.config.has_auto_precision() {
        let scale = loss_scale(keys)?;
        let refuses_bf16 = keys.config.is_set("bf16.enabled");
        let other = match keys.config.auto_precision {
            AutoPrecision::Bf16 if !refuses_bf16 => Precision::Bf16,
            AutoPrecision::Fp32 => Precision::Fp32,
            AutoPrecision::Fp16 | AutoPrecision::Bf16 => return Ok(Precision::Fp16(scale)),
        };
        // A file has the loss scale's keys for other models, but the command line is for this one.
        for key in dotted_keys(&keys.config.to_json()).into_keys() {
            if key.starts_with("fp16.") && key != "fp16.enabled" && !keys.config.is_from_file(&key)
            {
                keys.report_idle(&key);
            }
        }
        return Ok(other);
    }
    Ok(match chosen {
        None => Precision::Fp32,
        Some((_, Precision::Fp16(_))) => Precision::Fp16(loss_scale(keys)?),
        Some((_, other)) => other,
    })
}

/// FP16, before the keys of its loss scale are read.
fn fp16() -> Precision {
    Precision::Fp16(LossScalerConfig::new())
}

/// The format that the `fp16` block asks for, and the key that does. Its `type` is how GPT-NeoX 1.0
/// chose BF16.
fn fp16_block(
    keys: &mut Reader,
    notes: &mut Vec<String>,
) -> Result<Option<(&'static str, Precision)>, Error> {
    let types = [("fp16", false), ("float16", false), ("bfloat16", true), ("bf16", true)];
    let (is_auto, has_type) = (keys.config.is_auto("fp16.enabled"), keys.config.is_set(TYPE));
    let enabled = keys
        .parse("fp16.enabled", "true, false or `auto`", |value| {
            if is_auto { Some(has_type.then_some(true)) } else { value.as_bool().map(Some) }
        })?
        .flatten();
    let counts = enabled != Some(false);
    if keys.effective_if(counts, |keys| keys.choice(TYPE, &types))? == Some(true) && counts {
        if !keys.config.began_in_fp16 {
            return Ok(Some((TYPE, Precision::Bf16)));
        }
        notes.push(format!(
            "{} asks for BF16, but this run began in FP16 and goes on in it; a new run takes BF16",
            keys.config.origin(TYPE)
        ));
    }
    Ok((enabled == Some(true)).then_some(("fp16.enabled", fp16())))
}

fn loss_scale(keys: &mut Reader) -> Result<LossScalerConfig, Error> {
    let fixed = keys.number("fp16.loss_scale", Bounds::NonNegative)?;
    if let Some(scale) = fixed.filter(|&scale| scale > 0.0) {
        return Ok(LossScalerConfig::fixed(scale));
    }
    // 2^127 is the largest power of two in FP32.
    let power = keys.whole("fp16.initial_scale_power", 0..=127u32)?.unwrap_or(16);
    let initial = (1u128 << power) as f64;
    let minimum = keys.number("fp16.min_loss_scale", Bounds::Positive)?.unwrap_or(1.0);
    if minimum > initial {
        let problem = format!("{minimum} is above the first scale, 2^{power}");
        return Err(keys.conflict("fp16.min_loss_scale", problem, "fp16.initial_scale_power"));
    }
    let mut scaler = LossScalerConfig::new().with_initial(initial).with_minimum(minimum);
    scaler.window = keys.whole("fp16.loss_scale_window", 1..=u32::MAX)?.unwrap_or(scaler.window);
    scaler.hysteresis = keys.whole("fp16.hysteresis", 1..=u32::MAX)?.unwrap_or(scaler.hysteresis);
    Ok(scaler.with_consecutive_hysteresis(keys.flag("fp16.consecutive_hysteresis")?))
}

/// Gradients are summed in the model's format or in FP32. The default is DeepSpeed's.
pub(super) fn fp32_gradients(
    keys: &mut Reader,
    precision: Precision,
    zero_stage: u64,
) -> Result<bool, Error> {
    let (options, default): (&[_], _) = match precision {
        Precision::Fp32 => (&[("fp32", true)], true),
        Precision::Fp16(_) => (&[("fp16", false), ("fp32", true)], false),
        Precision::Bf16 => (&[("bf16", false), ("fp32", true)], zero_stage == 0),
    };
    Ok(keys.choice("data_types.grad_accum_dtype", options)?.unwrap_or(default))
}

/// The format that `name` gives at this precision. FP32 weights are their own master.
pub(super) fn weight_format(name: &Value, precision: Precision) -> Result<WeightFormat, String> {
    match (choose(name, WeightFormat::ALL)?, precision) {
        (WeightFormat::Int8, _) => Ok(WeightFormat::Int8),
        (_, Precision::Fp32) => Ok(WeightFormat::Master),
        (WeightFormat::Stochastic, Precision::Fp16(_)) => {
            Err("stochastic needs BF16; in FP16 neox8 takes master, corrected or int8".to_owned())
        }
        (format, _) => Ok(format),
    }
}

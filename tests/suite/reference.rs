//! Plain FP64 optimizers, and a plain reader of the stored formats as docs/formats.md gives them.

use burn::tensor::{DType, Tensor};
use burn_lowbit::optim::RuleConfig;
use burn_lowbit::*;
use lowbit_kernels::{ParameterState, Step};

use crate::support::values;

/// The first, slow and second moment of one element.
pub type Moments = [f64; 3];

/// One update, as its paper writes it.
pub fn update(step: &Step, weight: f64, grad: f64, [m, slow, v]: Moments) -> (f64, Moments) {
    let is_decoupled =
        matches!(step.rule, RuleConfig::AdamW(_) | RuleConfig::Lion(_) | RuleConfig::AdEMAMix(_));
    let (decay, l2) = if is_decoupled {
        (step.rule.weight_decay(), 0.0)
    } else {
        (0.0, step.rule.weight_decay())
    };
    let (g, t) = (grad * step.gradient_factor + l2 * weight, step.count as f64);
    let mean = |beta: f64, old: f64, new: f64| beta * old + (1.0 - beta) * new;
    let unbiased = |beta: f64, moment: f64| moment / (1.0 - beta.powf(t));
    let (direction, moments) = match step.rule {
        RuleConfig::Adam(AdamConfig { beta_1: b1, beta_2: b2, epsilon, .. })
        | RuleConfig::AdamW(AdamWConfig { beta_1: b1, beta_2: b2, epsilon, .. }) => {
            let (m, v) = (mean(b1, m, g), mean(b2, v, g * g));
            (unbiased(b1, m) / (unbiased(b2, v).sqrt() + epsilon), [m, 0.0, v])
        }
        RuleConfig::AdEMAMix(AdEMAMixConfig {
            beta_1: b1,
            beta_2: b2,
            beta_3: b3,
            alpha,
            epsilon,
            alpha_warmup,
            beta_3_warmup,
            ..
        }) => {
            let alpha = alpha.min(alpha * t / alpha_warmup as f64);
            let q = (t / beta_3_warmup as f64).min(1.0);
            let b3 = (b1.ln() * b3.ln() / ((1.0 - q) * b3.ln() + q * b1.ln())).exp();
            let (m, slow, v) = (mean(b1, m, g), mean(b3, slow, g), mean(b2, v, g * g));
            ((unbiased(b1, m) + alpha * slow) / (unbiased(b2, v).sqrt() + epsilon), [m, slow, v])
        }
        RuleConfig::Lion(LionConfig { beta_1: b1, beta_2: b2, .. }) => {
            let blend = mean(b1, m, g);
            (if blend == 0.0 { 0.0 } else { blend.signum() }, [mean(b2, m, g), 0.0, 0.0])
        }
        RuleConfig::Sgd(SgdConfig { momentum: 0.0, .. }) => (g, [0.0; 3]),
        RuleConfig::Sgd(SgdConfig { momentum, nesterov, .. }) => {
            let m = momentum * m + g;
            (if nesterov { g + momentum * m } else { m }, [m, 0.0, 0.0])
        }
        RuleConfig::RmsProp(RmsPropConfig { alpha, epsilon, .. }) => {
            let v = mean(alpha, v, g * g);
            (g / (v.sqrt() + epsilon), [0.0, 0.0, v])
        }
        RuleConfig::AdaGrad(AdaGradConfig { epsilon, .. }) => {
            (g / ((v + g * g).sqrt() + epsilon), [0.0, 0.0, v + g * g])
        }
        rule => panic!("{rule:?} has no reference"),
    };
    (weight * (1.0 - step.lr * decay) - step.lr * direction, moments)
}

/// What log-span state adds to the root by which it divides, after update `count`.
pub fn offset(rule: RuleConfig, count: u64) -> f64 {
    match rule {
        RuleConfig::Adam(AdamConfig { beta_2: beta, epsilon, .. })
        | RuleConfig::AdamW(AdamWConfig { beta_2: beta, epsilon, .. })
        | RuleConfig::AdEMAMix(AdEMAMixConfig { beta_2: beta, epsilon, .. }) => {
            epsilon * (1.0 - beta.powf(count as f64)).sqrt()
        }
        _ => 0.0,
    }
}

fn part<T: burn::tensor::Element>(state: &ParameterState, name: &str) -> Vec<T> {
    let found = state.tensors().find(|(part, _)| *part == name);
    found.map_or(Vec::new(), |(_, tensor)| tensor.to_data().iter().collect())
}

/// Each weight, as precisely as its format holds it.
pub fn weights<const D: usize>(weight: &Tensor<D>, state: &ParameterState) -> Vec<f32> {
    let layout = state.layout();
    match (layout.dtype, layout.weights) {
        (DType::F32, _) | (_, WeightFormat::Stochastic) => values(weight),
        (_, WeightFormat::Master) => part(state, "master")[..layout.len].to_vec(),
        (dtype, WeightFormat::Corrected) => {
            let unit = if dtype == DType::F16 { 32 } else { 256 };
            let join = |(weight, correction): (f32, u8)| {
                f32::from_bits(
                    weight.to_bits().strict_add_signed(i32::from(correction as i8) * unit),
                )
            };
            values(weight).into_iter().zip(part(state, "corrections")).map(join).collect()
        }
        (_, format) => panic!("{format} has no reference"),
    }
}

/// A stored number, and the numbers of the codes on each side of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stored {
    pub below: f64,
    pub value: f64,
    pub above: f64,
}

/// Each element's three moments as they are stored. With a second moment, a log-span format holds
/// the root of that, and the ratios of the others to the root plus [`offset`].
pub fn stored(state: &ParameterState) -> Vec<[Stored; 3]> {
    let layout = *state.layout();
    let (floats, codes, scales): (Vec<f32>, Vec<u8>, Vec<f32>) =
        (part(state, "moments"), part(state, "codes"), part(state, "scales"));
    let (bits, padded) = (layout.state.bits(), layout.len.next_multiple_of(32));
    let per_block = scales.len() / layout.len.div_ceil(layout.block_size);
    let present = [layout.moments.first, layout.moments.slow, layout.moments.second];

    let read = |i: usize, moment: usize| {
        let index = present[..moment].iter().filter(|&&present| present).count();
        let at = index * padded + i;
        if layout.state == StateFormat::Float32 {
            let value = f64::from(floats[at]);
            return Stored { below: value, value, above: value };
        }
        let scales = &scales[i / layout.block_size * per_block + index..];
        let scale = f64::from(scales[0]);
        let code =
            i32::from(if bits == 8 { codes[at] } else { codes[at / 2] >> (at % 2 * 4) & 15 });
        let signed = if code >= 1 << (bits - 1) { code - (1 << bits) } else { code };
        let value = |shift: i32| match layout.state {
            StateFormat::Dynamic8 => {
                let map = if moment == 2 { DynamicMap::Unsigned } else { DynamicMap::Signed };
                let beyond = f64::from(code + shift - (code + shift).clamp(0, 255));
                (f64::from(map.values()[(code + shift).clamp(0, 255) as usize]) + beyond) * scale
            }
            _ if moment == 2 && code + shift <= 0 => 0.0,
            _ if moment == 2 => {
                let (start, end) = (scales[0].to_bits(), scales[1].to_bits());
                let stride = (end - start) / ((1 << bits) - 2) + 2;
                f32::from_bits(start + (code + shift - 1) as u32 * stride).into()
            }
            _ if layout.moments.second => f64::from(signed + shift) * scale,
            _ => {
                let (size, per_octave) = ((signed + shift).abs(), 1 << (bits - 3));
                let fraction = f64::from(size % per_octave) / f64::from(per_octave);
                let size = 2f64.powi(size / per_octave) * (1.0 + fraction) - 1.0;
                size.copysign((signed + shift).into()) * scale
            }
        };
        Stored { below: value(-1), value: value(0), above: value(1) }
    };
    let element = |i| {
        [0, 1, 2].map(|moment| if present[moment] { read(i, moment) } else { Stored::default() })
    };
    (0..layout.len).map(element).collect()
}

fn holds_ratios(state: &ParameterState) -> bool {
    let layout = state.layout();
    matches!(layout.state, StateFormat::LogSpan8 | StateFormat::LogSpan4) && layout.moments.second
}

/// The moments that `stored` stands for.
pub fn from_stored(state: &ParameterState, stored: [Stored; 3], offset: f64) -> Moments {
    let [m, slow, v] = stored.map(|stored| stored.value);
    if holds_ratios(state) { [m * (v + offset), slow * (v + offset), v * v] } else { [m, slow, v] }
}

/// The numbers that `state`'s format rounds, for these moments. `root` is the one that it stored.
pub fn to_stored(state: &ParameterState, [m, slow, v]: Moments, root: f64, offset: f64) -> Moments {
    let over = |x: f64, root: f64| x / (root + offset).max(f64::MIN_POSITIVE);
    if holds_ratios(state) { [over(m, v.sqrt()), over(slow, root), v.sqrt()] } else { [m, slow, v] }
}

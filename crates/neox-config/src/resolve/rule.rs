//! The choice of update rule, and its hyperparameters.

use crate::reader::{Bounds, Reader, choose};
use crate::yaml::quote;
use crate::{Error, Rule};

const TYPE: &str = "optimizer.type";
const OVERRIDE: &str = "quantization.optimizer";

pub(super) const LR: &str = "optimizer.params.lr";
const BETAS: &str = "optimizer.params.betas";
const EPS: &str = "optimizer.params.eps";
const MOMENTUM: &str = "optimizer.params.momentum";
const NESTEROV: &str = "optimizer.params.nesterov";
const DAMPENING: &str = "optimizer.params.dampening";
const ALPHA: &str = "optimizer.params.alpha";
const T_ALPHA: &str = "optimizer.params.t_alpha";
const T_BETA3: &str = "optimizer.params.t_beta3";
const BIAS_CORRECTION: &str = "optimizer.params.bias_correction";
const AMSGRAD: &str = "optimizer.params.amsgrad";
const ADAM_W_MODE: &str = "optimizer.params.adam_w_mode";

/// A rule without its hyperparameters.
#[derive(Clone, Copy)]
enum Kind {
    Adam,
    AdamW,
    Lion,
    Sgd,
    RmsProp,
    Adagrad,
    AdEMAMix,
}

/// Upstream's Adam decays weights apart from the gradient.
const UPSTREAM_NAMES: &[(&str, Kind)] =
    &[("adam", Kind::AdamW), ("cpu_adam", Kind::AdamW), ("lion", Kind::Lion), ("sgd", Kind::Sgd)];

const NAMES: &[(&str, Kind)] = &[
    ("adam", Kind::AdamW),
    ("adamw", Kind::AdamW),
    ("adam-l2", Kind::Adam),
    ("lion", Kind::Lion),
    ("sgd", Kind::Sgd),
    ("rmsprop", Kind::RmsProp),
    ("adagrad", Kind::Adagrad),
    ("ademamix", Kind::AdEMAMix),
];

impl Kind {
    fn title(self) -> &'static str {
        match self {
            Self::Adam => "Adam with an L2 penalty",
            Self::AdamW => "Adam",
            Self::Lion => "Lion",
            Self::Sgd => "SGD",
            Self::RmsProp => "RMSprop",
            Self::Adagrad => "Adagrad",
            Self::AdEMAMix => "AdEMAMix",
        }
    }

    /// The keys that this rule takes and some other does not.
    fn parameters(self) -> &'static [&'static str] {
        match self {
            Self::Adam => &[BETAS, EPS, BIAS_CORRECTION, AMSGRAD],
            Self::AdamW => &[BETAS, EPS, BIAS_CORRECTION, AMSGRAD, ADAM_W_MODE],
            Self::Lion => &[BETAS],
            Self::Sgd => &[MOMENTUM, NESTEROV, DAMPENING],
            Self::RmsProp => &[ALPHA, EPS],
            Self::Adagrad => &[EPS],
            Self::AdEMAMix => &[BETAS, ALPHA, EPS, T_ALPHA, T_BETA3],
        }
    }
}

pub(super) fn read(keys: &mut Reader) -> Result<Rule, Error> {
    let named = keys.choice(OVERRIDE, NAMES)?;
    if named.is_none() && keys.config.get("optimizer").is_none() {
        return Err(keys.missing("optimizer"));
    }
    let upstream = keys.effective_if(named.is_none(), upstream_kind)?;
    let kind = named.unwrap_or(upstream);
    check_parameters(keys, kind, upstream)?;
    Ok(match kind {
        Kind::Adam => Rule::Adam { betas: betas(keys, 0.999)?, epsilon: epsilon(keys, 1e-8)? },
        Kind::AdamW => Rule::AdamW { betas: betas(keys, 0.999)?, epsilon: epsilon(keys, 1e-8)? },
        Kind::Lion => Rule::Lion { betas: betas(keys, 0.99)? },
        Kind::Sgd => sgd(keys)?,
        Kind::RmsProp => Rule::RmsProp {
            alpha: keys.number(ALPHA, Bounds::BelowOne)?.unwrap_or(0.99),
            epsilon: epsilon(keys, 1e-8)?,
        },
        Kind::Adagrad => Rule::Adagrad { epsilon: epsilon(keys, 1e-10)? },
        Kind::AdEMAMix => ademamix(keys)?,
    })
}

/// The peak learning rate. The defaults are bitsandbytes', and PyTorch's for SGD.
pub(super) fn learning_rate(keys: &mut Reader, rule: Rule) -> Result<f64, Error> {
    Ok(keys.number(LR, Bounds::NonNegative)?.unwrap_or(match rule {
        Rule::Lion { .. } => 1e-4,
        Rule::Adam { .. } | Rule::AdamW { .. } | Rule::Sgd { .. } | Rule::AdEMAMix { .. } => 1e-3,
        Rule::RmsProp { .. } | Rule::Adagrad { .. } => 1e-2,
    }))
}

fn upstream_kind(keys: &mut Reader) -> Result<Kind, Error> {
    let Some(name) = keys.value(TYPE) else {
        return Ok(Kind::AdamW);
    };
    choose(name, UPSTREAM_NAMES).map_err(|unsupported| {
        let problem = match choose(name, NAMES) {
            Ok(_) => format!("GPT-NeoX has no type {}; move it to `{OVERRIDE}`", quote(name)),
            Err(_) => format!("{unsupported} here, and more in `{OVERRIDE}`"),
        };
        keys.error(TYPE, problem)
    })
}

/// Refuses the parameters of other rules. Those of the `upstream` rule are only reported, so that
/// one key is enough to try another rule on a config.
fn check_parameters(keys: &mut Reader, kind: Kind, upstream: Kind) -> Result<(), Error> {
    for key in NAMES.iter().flat_map(|(_, other)| other.parameters()) {
        if keys.config.get(key).is_none() || kind.parameters().contains(key) {
            continue;
        }
        if !upstream.parameters().contains(key) {
            let chooser = if keys.config.get(OVERRIDE).is_some() { OVERRIDE } else { TYPE };
            let origin = keys.config.origin(chooser);
            let problem = format!("is not a parameter of {}, from {origin}", kind.title());
            return Err(keys.error(key, problem));
        }
        keys.report_idle(key);
    }
    Ok(())
}

fn betas(keys: &mut Reader, default_second: f64) -> Result<[f64; 2], Error> {
    let betas = keys.numbers(BETAS, "two", Bounds::BelowOne, |list| list.try_into().ok())?;
    Ok(betas.unwrap_or([0.9, default_second]))
}

fn epsilon(keys: &mut Reader, default: f64) -> Result<f64, Error> {
    Ok(keys.number(EPS, Bounds::Positive)?.unwrap_or(default))
}

fn sgd(keys: &mut Reader) -> Result<Rule, Error> {
    let momentum = keys.number(MOMENTUM, Bounds::BelowOne)?.unwrap_or(0.0);
    let nesterov = keys.flag(NESTEROV)?;
    if nesterov && momentum as f32 == 0.0 {
        return Err(keys.error(NESTEROV, format!("needs `{MOMENTUM}` above 0")));
    }
    Ok(Rule::Sgd { momentum, nesterov })
}

fn ademamix(keys: &mut Reader) -> Result<Rule, Error> {
    const DEFAULT_BETAS: [f64; 3] = [0.9, 0.999, 0.9999];
    let betas = keys.numbers(BETAS, "two or three", Bounds::BelowOne, |list| match *list {
        [first, second] => Some([first, second, DEFAULT_BETAS[2]]),
        _ => list.try_into().ok(),
    })?;
    let betas = betas.unwrap_or(DEFAULT_BETAS);
    let beta3_warmup = keys.whole(T_BETA3, 0..=u64::MAX)?.unwrap_or(0);
    // The warm-up divides by the logarithms of both.
    if beta3_warmup > 0 && betas[0].min(betas[2]) as f32 == 0.0 {
        let origin = keys.config.origin(BETAS);
        let problem = format!("needs a first and a third beta above 0, unlike {origin}");
        return Err(keys.error(T_BETA3, problem));
    }
    Ok(Rule::AdEMAMix {
        betas,
        alpha: keys.number(ALPHA, Bounds::NonNegative)?.unwrap_or(5.0),
        epsilon: epsilon(keys, 1e-8)?,
        alpha_warmup: keys.whole(T_ALPHA, 0..=u64::MAX)?.unwrap_or(0),
        beta3_warmup,
    })
}

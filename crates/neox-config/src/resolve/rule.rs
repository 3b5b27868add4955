//! The choice of update rule, and its hyperparameters.
//!
//! A rule's settings are keys of `optimizer.params` under their own names, but for [`RENAMED`].

use lowbit_spec::Setting;
use lowbit_spec::rules::{AdamWConfig, RuleConfig};

use crate::Error;
use crate::reader::{Bounds, Reader, choose};
use crate::yaml::quote;

const TYPE: &str = "optimizer.type";
const OVERRIDE: &str = "quantization.optimizer";
const BETAS: &str = "optimizer.params.betas";
const MOMENTUM: &str = "optimizer.params.momentum";
const T_BETA3: &str = "optimizer.params.t_beta3";

/// PyTorch's and bitsandbytes' names.
const RENAMED: [(&str, &str); 6] = [
    ("beta_1", "betas"),
    ("beta_2", "betas"),
    ("beta_3", "betas"),
    ("epsilon", "eps"),
    ("alpha_warmup", "t_alpha"),
    ("beta_3_warmup", "t_beta3"),
];

/// Parameters that are accepted at one value, and the rules that have them.
const FIXED: [(&str, &[&str]); 4] = [
    ("bias_correction", &["Adam", "AdamW", "Muon"]),
    ("amsgrad", &["Adam", "AdamW", "Muon"]),
    ("adam_w_mode", &["AdamW", "Muon"]),
    ("dampening", &["SGD"]),
];

/// Each name in a config, with its rule at that rule's defaults.
pub(super) fn names() -> Vec<(&'static str, RuleConfig)> {
    let named = |mut rule: RuleConfig| {
        // PyTorch's SGD has no momentum unless it is given one.
        if let RuleConfig::Sgd(sgd) = &mut rule {
            sgd.momentum = 0.0;
        }
        rule.facts().keys.iter().map(move |&key| (key, rule))
    };
    RuleConfig::all().into_iter().flat_map(named).collect()
}

pub(super) fn read(keys: &mut Reader) -> Result<RuleConfig, Error> {
    let named = keys.choice(OVERRIDE, &names())?;
    if named.is_none() && keys.config.get("optimizer").is_none() {
        return Err(keys.missing("optimizer"));
    }
    let upstream = keys.effective_if(named.is_none(), upstream_rule)?;
    let mut rule = named.unwrap_or(upstream);
    check_parameters(keys, rule, upstream)?;
    read_betas(keys, &mut rule)?;
    for Setting { name, bounds, .. } in rule.settings() {
        if let Some(key) = key_of(name).filter(|key| key != BETAS && keys.config.is_set(key)) {
            keys.setting(&key, bounds)?.into_iter().for_each(|value| rule.set(name, value));
        }
    }
    rule.set("weight_decay", keys.number("weight_decay", Bounds::NonNegative)?.unwrap_or(0.1));

    let is_zero = |name| rule.settings().iter().any(|it| it.name == name && it.value as f32 == 0.0);
    match rule {
        RuleConfig::Sgd(sgd) if sgd.nesterov && is_zero("momentum") => {
            Err(keys.error("optimizer.params.nesterov", format!("needs `{MOMENTUM}` above 0")))
        }
        RuleConfig::Muon(muon) if muon.ns_steps >= 100 => {
            Err(keys.error("optimizer.params.ns_steps", "must be below 100"))
        }
        // The warm-up divides by the logarithms of both.
        RuleConfig::AdEMAMix(it)
            if it.beta_3_warmup > 0 && (is_zero("beta_1") || is_zero("beta_3")) =>
        {
            let origin = keys.config.origin(BETAS);
            Err(keys
                .error(T_BETA3, format!("needs a first and a third beta above 0, unlike {origin}")))
        }
        _ => Ok(rule),
    }
}

/// The key that has chosen the rule.
pub(super) fn chooser(keys: &Reader) -> &'static str {
    if keys.config.is_set(OVERRIDE) { OVERRIDE } else { TYPE }
}

fn key_of(setting: &str) -> Option<String> {
    let name = RENAMED.iter().find(|(ours, _)| *ours == setting).map_or(setting, |it| it.1);
    (name != "weight_decay").then(|| format!("optimizer.params.{name}"))
}

fn upstream_rule(keys: &mut Reader) -> Result<RuleConfig, Error> {
    let Some(name) = keys.value(TYPE) else {
        return Ok(AdamWConfig::new().into());
    };
    let mut upstream = names();
    upstream.retain(|(name, _)| matches!(*name, "adam" | "lion" | "sgd" | "muon"));
    upstream.insert(1, ("cpu_adam", AdamWConfig::new().into()));
    choose(name, &upstream).map_err(|unsupported| {
        let problem = match choose(name, &names()) {
            Ok(_) => format!("GPT-NeoX has no type {}; move it to `{OVERRIDE}`", quote(name)),
            Err(_) => format!("{unsupported} here, and more in `{OVERRIDE}`"),
        };
        keys.error(TYPE, problem)
    })
}

/// The keys of `optimizer.params` that `rule` takes.
fn parameters(rule: RuleConfig) -> Vec<String> {
    let fixed = FIXED.iter().filter(|(_, rules)| rules.contains(&rule.name())).map(|it| it.0);
    rule.settings().iter().map(|setting| setting.name).chain(fixed).filter_map(key_of).collect()
}

/// Refuses the parameters of other rules. Those of the `upstream` rule are only reported, so that
/// one key is enough to try another rule on a config.
fn check_parameters(
    keys: &mut Reader,
    rule: RuleConfig,
    upstream: RuleConfig,
) -> Result<(), Error> {
    for key in RuleConfig::all().into_iter().flat_map(parameters) {
        if !keys.config.is_set(&key) || parameters(rule).contains(&key) {
            continue;
        }
        if !parameters(upstream).contains(&key) {
            // Upstream's Adam decays weights apart from the gradient.
            let title = match rule {
                RuleConfig::AdamW(_) => "Adam",
                RuleConfig::Adam(_) => "Adam with an L2 penalty",
                other => other.name(),
            };
            let origin = keys.config.origin(chooser(keys));
            return Err(keys.error(&key, format!("is not a parameter of {title}, from {origin}")));
        }
        keys.report_idle(&key);
    }
    Ok(())
}

/// A third beta may be left out.
fn read_betas(keys: &mut Reader, rule: &mut RuleConfig) -> Result<(), Error> {
    let mut betas = rule.settings();
    betas.retain(|setting| key_of(setting.name).is_some_and(|key| key == BETAS));
    let count = match betas.len() {
        0 => return Ok(()),
        1 => "one",
        2 => "two",
        _ => "two or three",
    };
    let lengths = betas.len().min(2)..=betas.len();
    let shape = |list: &[f64]| lengths.contains(&list.len()).then(|| list.to_vec());
    let given = keys.numbers(BETAS, count, Bounds::BelowOne, shape)?.unwrap_or_default();
    betas.iter().zip(given).for_each(|(beta, value)| rule.set(beta.name, value));
    Ok(())
}

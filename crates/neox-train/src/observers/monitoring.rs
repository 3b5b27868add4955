//! Records the precision monitor's readings, and words its warnings in the terms of a run's config.

use std::collections::BTreeMap;

use burn_lowbit::monitor::{Remedy, Symptom, TensorReading};
use burn_lowbit::{StepReport, Warning};
use neox_config::{ParameterGroup, Precision, Run, WeightFormat};
use neox_metrics::WriteError;
use serde_json::{Value, json};

use super::{Observer, Outcome, Taken};
use crate::learner::Model;
use crate::logs::Logs;
use crate::session::Session;

/// Below this loss a model has learnt its batch by heart, and its gradients vanish in any precision.
const LEARNT: f64 = 1e-3;
const FROZEN_ERROR: &str = "frozen_weight_error";

pub(crate) struct Monitoring;

impl Observer for Monitoring {
    fn after_step(&mut self, session: &mut Session, model: &Model, taken: &Taken) -> Outcome {
        let (step, report, run) = (taken.step.number, &taken.report, &session.run);
        let word = |warning: &Warning| format!("{}; {}", warning.finding(), advice(run, warning));
        let matters = |it: &&Warning| !(it.symptom == Symptom::Underflow && report.loss < LEARNT);
        let warnings: Vec<_> = report.warnings.iter().filter(matters).map(word).collect();
        // These never change, so only the first reading has them.
        let is_first = report.reading.as_ref().is_some_and(|reading| reading.update == 1);
        let frozen = if is_first { model.trainer().model.frozen_errors().to_vec() } else { vec![] };
        session.groups.agree(record(&mut session.logs, step, report, &frozen, &warnings))?;
        warnings.iter().for_each(|text| session.note(format!("warning: at step {step}, {text}")));
        Ok(())
    }
}

/// TensorBoard gets the worst of each figure over all tensors.
fn record(
    logs: &mut Logs,
    step: u64,
    report: &StepReport,
    frozen_errors: &[(String, f64)],
    warnings: &[String],
) -> Result<(), WriteError> {
    let reading = report.reading.as_ref();
    if let Some((board, reading)) = logs.board.as_mut().zip(reading) {
        let mut worst = BTreeMap::new();
        let frozen = frozen_errors.iter().map(|&(_, error)| (FROZEN_ERROR, error));
        for (name, value) in reading.tensors.iter().flat_map(TensorReading::figures).chain(frozen) {
            let most: &mut f64 = worst.entry(format!("precision/{name}")).or_default();
            *most = most.max(value);
        }
        board.write(step, worst.into_iter().collect())?;
    }
    let Some(rows) = logs.precision.as_mut().filter(|_| reading.is_some() || !warnings.is_empty())
    else {
        return Ok(());
    };
    let trained = reading.iter().flat_map(|reading| &reading.tensors).map(|it| json!(it));
    let frozen = frozen_errors.iter().map(|(name, it)| json!({ "name": name, FROZEN_ERROR: it }));
    let mut tensors = trained.chain(frozen).collect();
    shorten(&mut tensors);
    rows.append(&json!({
        "step": step,
        "loss_scale": report.loss_scale,
        "skipped": reading.map(|reading| reading.skipped),
        "tensors": tensors,
        "warnings": warnings,
    }))
}

/// Figures from a sample deserve no more than four digits, and the file is half as long for it.
fn shorten(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(shorten),
        Value::Object(fields) => fields.values_mut().for_each(shorten),
        Value::Number(number) => {
            *value = json!(number.as_f64().and_then(|x| format!("{x:.3e}").parse::<f64>().ok()));
        }
        _ => {}
    }
}

/// A resumed run keeps its formats and its dynamic loss scale, so changing those takes a new run.
fn advice(run: &Run, Warning { parameter, remedy, .. }: &Warning) -> String {
    let afresh = |change: &str| format!("start a new run with {change}");
    let storage = |key: &str, name: &str, sets_key: fn(&ParameterGroup) -> bool| {
        let matches =
            |group: &ParameterGroup| group.patterns.iter().any(|text| parameter.contains(text));
        let deciding = run.optimizer.groups.iter().rposition(|it| sets_key(it) && matches(it));
        afresh(&match deciding {
            Some(index) => {
                format!("`{key}: {name}` in entry {} of `quantization.groups`", index + 1)
            }
            None => format!("--set quantization.{key}={name}"),
        })
    };
    let alone = |weights: &str| {
        afresh(&format!(
            "`{{match: {parameter}, weights: {weights}}}` last in `quantization.groups`"
        ))
    };
    match *remedy {
        Remedy::DynamicLossScale(power) => {
            let is_static = matches!(run.precision, Precision::Fp16(scale) if !scale.dynamic);
            let release = if is_static { "--set fp16.loss_scale=0 " } else { "" };
            afresh(&format!("{release}--set fp16.initial_scale_power={power}"))
        }
        Remedy::LossScaleWindow(steps) => format!("add --set fp16.loss_scale_window={steps}"),
        Remedy::Bf16 => afresh("--set precision=bfloat16 --set fp16=null"),
        Remedy::State(format) => storage("state", format.key(), |group| group.state.is_some()),
        // The matrices should stay as they are.
        Remedy::MasterWeights if run.optimizer.weights == WeightFormat::Int8 => alone("master"),
        Remedy::MasterWeights => storage("weights", "master", |group| group.weights.is_some()),
        Remedy::FloatWeights => alone("corrected"),
        Remedy::HigherLearningRate => {
            "FP32 would lose them too, so raise `optimizer.params.lr`".into()
        }
        Remedy::SkipInt8 => {
            let layer = parameter.strip_suffix("weight").unwrap_or(parameter);
            let skipped = run.int8.iter().flat_map(|int8| &int8.skip.0).map(String::as_str);
            let texts: Vec<_> = skipped.chain([layer]).collect();
            format!("set `quantization.int8.skip` to {}", json!(texts))
        }
        other => other.to_string(),
    }
}

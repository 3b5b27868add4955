//! `precision.jsonl`, and the monitor's warnings in the terms of a run's config.

use std::path::PathBuf;

use burn_lowbit::{Remedy, StateFormat, StepReport, Warning};
use neox_config::{LossScale, ParameterGroup, Precision, Run};
use serde_json::{Value, json};

use crate::Error;
use crate::rows::Rows;

pub(crate) const NAME: &str = "precision";

pub(crate) struct PrecisionLog(Option<Rows>);

impl PrecisionLog {
    /// Opens the file to carry on after `step`, as [`Rows::open`] does.
    pub fn open(run: &Run, step: u64) -> Result<(Self, Option<PathBuf>), Error> {
        // With monitoring now off, the rows of steps that are trained again must still go.
        let wanted = |folder: &&PathBuf| run.monitor.is_some() || Rows::path(folder, NAME).exists();
        let Some(folder) = run.log_dir.as_ref().filter(wanted) else {
            return Ok((Self(None), None));
        };
        let (rows, moved) = Rows::open(folder, NAME, step, |_| {})?;
        Ok((Self(Some(rows)), moved))
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        self.0.iter_mut().try_for_each(Rows::sync)
    }

    /// Writes what the monitor found in a step, if anything, and returns the lines to print.
    pub fn record(
        &mut self,
        run: &Run,
        step: u64,
        report: &StepReport,
    ) -> Result<Vec<String>, Error> {
        let word = |warning: &Warning| format!("{}; {}", warning.finding(), advice(run, warning));
        let warnings: Vec<_> = report.warnings.iter().map(word).collect();
        let reading = report.reading.as_ref();
        if let Some(rows) = self.0.as_mut().filter(|_| reading.is_some() || !warnings.is_empty()) {
            let mut tensors = json!(reading.map_or(&[][..], |reading| &reading.tensors));
            shorten(&mut tensors);
            rows.append(&json!({
                "step": step,
                "loss_scale": report.loss_scale,
                "skipped": reading.map(|reading| reading.skipped),
                "tensors": tensors,
                "warnings": warnings,
            }))?;
        }
        Ok(warnings.iter().map(|text| format!("warning: at step {step}, {text}")).collect())
    }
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
        afresh(&match run
            .optimizer
            .groups
            .iter()
            .rposition(|group| sets_key(group) && matches(group))
        {
            Some(index) => {
                format!("`{key}: {name}` in entry {} of `quantization.groups`", index + 1)
            }
            None => format!("--set quantization.{key}={name}"),
        })
    };
    match *remedy {
        Remedy::DynamicLossScale(power) => {
            let is_static = matches!(run.precision, Precision::Fp16(LossScale::Static(_)));
            let release = if is_static { "--set fp16.loss_scale=0 " } else { "" };
            afresh(&format!("{release}--set fp16.initial_scale_power={power}"))
        }
        Remedy::LossScaleWindow(steps) => format!("add --set fp16.loss_scale_window={steps}"),
        Remedy::Bf16 => afresh("--set precision=bfloat16 --set fp16=null"),
        Remedy::State(format) => {
            let name = if format == StateFormat::Float32 { "32bit" } else { "8bit" };
            storage("state", name, |group| group.state.is_some())
        }
        Remedy::MasterWeights => storage("weights", "master", |group| group.weights.is_some()),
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

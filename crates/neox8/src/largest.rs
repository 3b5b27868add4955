//! `neox8 plan --memory SIZE`, with no model.

use indicatif::HumanBytes;
use neox_config::Storage;
use neox_setup::{ByRecipe, DryRun, Largest, MemoryLimit};
use serde_json::{Value, json};

use crate::output::{Failure, result};

pub fn print(search: &Largest, limit: MemoryLimit, json: bool) -> Result<(), Failure> {
    let MemoryLimit::Bytes(bytes) = limit else {
        let problem = "with no config and no --from, --memory takes a size, such as 8GiB";
        return Err(Failure::BadInput(problem.to_owned()));
    };
    let found = search.within(bytes)?;
    let device = search.device.built_in().to_string();
    if json {
        let row = |(recipe, run): &ByRecipe| match run {
            Ok(run) => json!({ "recipe": recipe, "model": run.as_ref().map(to_json) }),
            Err(error) => json!({ "recipe": recipe, "model": null, "refused": error.to_string() }),
        };
        let largest: Vec<_> = found.iter().map(row).collect();
        result(json!({ "limit_bytes": bytes, "device": device, "largest": largest }));
        return Ok(());
    }
    result(format_args!(
        "The largest models like Pythia that fit in {} on {device}:\n",
        HumanBytes(bytes)
    ));
    result(line(["recipe", "parameters", "blocks x width", "step", "peak"].map(str::to_owned)));
    for (recipe, run) in &found {
        result(match run {
            Ok(Some(run)) => line(cells(recipe, run)),
            Ok(None) => format!("{recipe:10}none fits"),
            Err(error) => format!("{recipe:10}refused: {error}"),
        });
    }
    result("\nA step is micro batches x samples x tokens, and * marks recomputation.");
    if found.iter().any(|(recipe, _)| recipe == "qlora") {
        result(format_args!("qlora has a cost: {}.", Storage::NF4_COST));
    }
    Ok(())
}

fn line([recipe, parameters, shape, step, peak]: [String; 5]) -> String {
    format!("{recipe:10}{parameters:>10}{shape:>17}{step:>16}{peak:>13}")
}

fn cells(recipe: &str, dry_run: &DryRun) -> [String; 5] {
    let (run, plan) = (dry_run.run(), dry_run.plan());
    let mark = if run.recomputation.layers > 0 { "*" } else { "" };
    [
        recipe.to_owned(),
        match plan.parameters as f64 / 1e6 {
            millions @ ..1000.0 => format!("{millions:.0}M"),
            millions => format!("{:.1}B", millions / 1000.0),
        },
        format!("{} x {}", run.model.layers, run.model.hidden),
        format!(
            "{} x {} x {}{mark}",
            run.batch.accumulation, run.batch.micro, run.batch.seq_length
        ),
        HumanBytes(plan.memory.total()).to_string(),
    ]
}

fn to_json(dry_run: &DryRun) -> Value {
    let (run, plan) = (dry_run.run(), dry_run.plan());
    json!({
        "parameters": plan.parameters,
        "num_layers": run.model.layers,
        "hidden_size": run.model.hidden,
        "vocab": dry_run.vocab(),
        "micro_batch": run.batch.micro,
        "global_batch": run.batch.global(),
        "seq_length": run.batch.seq_length,
        "checkpoint_activations": run.recomputation.layers > 0,
        "peak_bytes": plan.memory.total(),
    })
}

//! A plan as the user reads it.

use indicatif::{HumanBytes, HumanCount};
use neox_config::{Batch, Parallel};
use neox_plan::Plan;
use neox_setup::DryRun;

/// The run in two lines, and its memory with a column for each of its `alternatives`.
pub fn describe(dry_run: &DryRun, alternatives: &[Plan]) -> String {
    let (run, own) = (dry_run.run(), dry_run.plan());
    let Batch { micro, accumulation, seq_length } = run.batch;
    let recomputation = if run.recompute_layers.is_some() { "with" } else { "without" };
    let ranks = match run.parallel {
        Parallel { replicas: 1, shards: 1, .. } => String::new(),
        Parallel { replicas, shards, zero_stage, .. } => format!(
            "\nSizes are for each rank of {replicas} data-parallel at ZeRO stage {zero_stage} x {shards} tensor-parallel"
        ),
    };
    let phases = own.phases.0.iter().map(|(name, &bytes)| format!("{name} {}", HumanBytes(bytes)));
    format!(
        "{} parameters, with a vocabulary of {}, on {}\n\
         A step is {accumulation} x {micro} samples of {seq_length} tokens, {recomputation} recomputation{ranks}\n\n\
         {}\n\n\
         In use by phase: {}",
        HumanCount(own.parameters),
        HumanCount(dry_run.vocab() as u64),
        dry_run.device(),
        columns(own, alternatives),
        phases.collect::<Vec<_>>().join(", "),
    )
}

fn columns(own: &Plan, alternatives: &[Plan]) -> String {
    let names = own.memory.categories().map(|(name, _)| name);
    let names = ["", ""].into_iter().chain(names).chain(["peak"]);
    let mut lines: Vec<_> = names.map(|name| format!("{name:11}")).collect();
    for (index, plan) in [own].into_iter().chain(alternatives).enumerate() {
        let heading = [if index == 0 { "this config" } else { "" }, &plan.label].map(str::to_owned);
        let sizes = plan.memory.categories().map(|(_, bytes)| bytes);
        let sizes = sizes.into_iter().chain([plan.memory.total()]);
        let cells = heading.into_iter().chain(sizes.map(|bytes| HumanBytes(bytes).to_string()));
        let width = plan.label.len().max("this config".len()) + 3;
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line += &format!("{cell:>width$}");
        }
    }
    lines.iter().map(|line| line.trim_end()).collect::<Vec<_>>().join("\n")
}

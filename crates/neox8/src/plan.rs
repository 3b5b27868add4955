//! `neox8 plan`.

use std::num::NonZeroU32;

use indicatif::{HumanBytes, HumanCount};
use neox_config::{Batch, Config};
use neox_device::{DeviceChoice, host_capacity};
use neox_plan::{Advice, Plan, Traffic};
use neox_setup::{DryRun, Largest, MemoryLimit};
use serde_json::{Value, json};

use crate::config_args::{ConfigArgs, parse_limit};
use crate::largest;
use crate::output::{Failure, note, result};
use crate::run_folder::RunFolder;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    neox8 plan configs/laptop.yml\n  \
    neox8 plan --memory 8GiB --device cuda\n  \
    neox8 plan configs/bnb_125M.yml --device cuda --memory 8GiB\n  \
    neox8 plan configs/bnb_125M.yml --device cuda --ranks 4 --set zero_optimization.stage=2")]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,
    /// If the run needs more than this, such as 8GiB, list settings that fit [default: this
    /// machine's memory for one rank on a CPU, and otherwise no limit].
    /// With no model, list the largest that each recipe can train in this.
    #[arg(long, value_name = "SIZE", value_parser = parse_limit, group = "configs")]
    memory: Option<MemoryLimit>,
    #[arg(long, default_value_t, help = format!("{}; it need not be here or built in", DeviceChoice::NAMES))]
    device: DeviceChoice,
    /// The entries of the tokenizer [default: read from it if it is on this machine, or else those
    /// of the usual one].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    vocab: Option<u32>,
    /// Plan each rank of a run in this many processes, as `mpirun -n` starts them.
    #[arg(long, value_name = "N", default_value_t = NonZeroU32::MIN)]
    ranks: NonZeroU32,
    /// Print one JSON object, with sizes in bytes.
    #[arg(long)]
    json: bool,
}

pub fn run(Args { config, memory, device, vocab, ranks, json }: Args) -> Result<(), Failure> {
    let sources = config.sources();
    let entries = vocab.map(|entries| entries as usize);
    let mut config = Config::load(&sources)?.with_ranks(ranks);
    let names_model = ["num_layers", "hidden_size", "load"].iter().any(|key| config.is_set(key));
    if let Some(limit) = memory
        && !(names_model || sources.from.is_some() || !sources.files.is_empty())
    {
        return largest::print(&Largest { sources: &sources, ranks, device, entries }, limit, json);
    }
    if RunFolder::is_wanted(&config, &sources) {
        // `train` would make a folder and save to it.
        config = config.with_settings(&["save=runs/new".to_owned()])?;
    }
    let dry_run = DryRun::new(&config, device, entries, memory.unwrap_or_default())?;
    dry_run.notes().for_each(note);
    let limit = match memory {
        Some(MemoryLimit::Bytes(bytes)) => Some(bytes),
        None if dry_run.device().uses_host_memory() && ranks.get() == 1 => host_capacity(),
        _ => None,
    };
    let advice = limit.map_or(Ok(Vec::new()), |limit| dry_run.advice(limit))?;
    let alternatives = dry_run.alternatives();
    if json {
        result(to_json(&dry_run, &alternatives, limit, &advice));
        return Ok(());
    }

    result(describe(&dry_run, &alternatives));
    if let Some(limit) = limit {
        let (peak, whose) =
            (dry_run.plan().memory.total(), memory.map_or("this machine's ", |_| ""));
        let size = HumanBytes(limit);
        result(match limit.checked_sub(peak).map(HumanBytes) {
            Some(spare) => format!("\nIt fits in {whose}{size}, with {spare} to spare."),
            None => format!("\nIt does not fit in {whose}{size}.\n{}", Advice::describe(&advice)),
        });
    }
    Ok(())
}

fn to_json(dry_run: &DryRun, others: &[Plan], limit: Option<u64>, advice: &[Advice]) -> Value {
    let plan = dry_run.plan();
    let alternative = |plan: &Plan| json!({ "label": plan.label, "peak_bytes": plan.memory.total(), "planned": plan.memory });
    json!({
        "parameters": plan.parameters,
        "peak_bytes": plan.memory.total(),
        "label": plan.label,
        "device": dry_run.device().to_string(),
        "vocab": dry_run.vocab(),
        "vocab_assumed": dry_run.is_vocab_assumed(),
        "micro_batch": dry_run.run().batch.micro,
        "global_batch": dry_run.run().batch.global(),
        "replicas": dry_run.run().parallel.replicas,
        "parts": dry_run.run().parallel.shards,
        "pipeline_stages": dry_run.run().parallel.pipeline,
        "seq_length": dry_run.run().batch.seq_length,
        "planned": plan.memory,
        "phase_peak_bytes": plan.phases,
        "host_bytes": plan.on_host,
        "file_bytes": plan.in_files,
        "traffic_bytes": plan.traffic,
        "alternatives": others.iter().map(alternative).collect::<Vec<_>>(),
        "limit_bytes": limit,
        "fits": limit.map(|limit| plan.memory.total() <= limit),
        "advice": advice,
    })
}

/// The run in two lines, and its memory with a column for each of its `alternatives`.
fn describe(dry_run: &DryRun, alternatives: &[Plan]) -> String {
    let (run, own) = (dry_run.run(), dry_run.plan());
    let Batch { micro, accumulation, seq_length } = run.batch;
    let recomputation = match (run.recomputation.layers, run.model.layers) {
        (0, _) => "without recomputation".to_owned(),
        (some, all) if some < all => format!("with recomputation of {some} of {all} layers"),
        _ => "with recomputation".to_owned(),
    };
    let ranks = match (run.parallel.ranks(), run.parallel.pipeline) {
        (1, _) => String::new(),
        (_, 1) => format!("\nSizes are for each rank of {}", run.parallel),
        _ => format!("\nSizes are for the fullest rank of {}", run.parallel),
    };
    let micro = neox_data::counted(micro, "sample");
    let phases = own.phases.0.iter().map(|(name, &bytes)| format!("{name} {}", HumanBytes(bytes)));
    format!(
        "{} parameters, with a vocabulary of {}, on {}\n\
         A step is {accumulation} x {micro} of {seq_length} tokens, {recomputation}{ranks}\n\n\
         {}\n\n\
         In use by phase: {}{}{}",
        HumanCount(own.parameters),
        HumanCount(dry_run.vocab() as u64),
        dry_run.device(),
        columns(own, alternatives),
        phases.collect::<Vec<_>>().join(", "),
        own.offloaded().map_or(String::new(), |it| format!("\nOffloaded: {it}")),
        sent(own.traffic),
    )
}

/// A line, unless nothing is sent.
fn sent(Traffic { replicas, tensor_group, pipeline, offload, .. }: Traffic) -> String {
    let ways = [
        (replicas, "to other replicas"),
        (tensor_group, "to tensor-parallel ranks"),
        (pipeline, "along the pipeline"),
        (offload, "to and from offload"),
    ];
    let used = ways.iter().filter(|(bytes, _)| *bytes > 0);
    let used: Vec<_> = used.map(|&(bytes, way)| format!("{} {way}", HumanBytes(bytes))).collect();
    if used.is_empty() { String::new() } else { format!("\nSent in a step: {}", used.join(", ")) }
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

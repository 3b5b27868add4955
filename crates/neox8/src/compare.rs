//! `neox8 compare`.

use std::env;
use std::process::Command;

use neox_compare::{Study, Sweep, Variant};
use neox_device::DeviceChoice;
use neox_report::{Comparison, Report, Status};
use neox_setup::MemoryLimit;

use crate::config_args::{ConfigArgs, parse_limit};
use crate::output::{Failure, note, result};
use crate::report;

/// The hidden command that each variant's process runs.
pub const WORKER: &str = "compare-worker";

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  \
        neox8 compare configs/laptop.yml --data corpus.jsonl --tokenizer bytes --out runs/compare --max-gap 0.02\n  \
        neox8 compare my.yml --variant fp32 --variant bf16-8bit --variant 'small blocks: fp16-4bit, quantization.block_size=64'\n  \
        neox8 compare my.yml --sweep quantization.state=8bit,8bit-bnb,4bit --sweep quantization.block_size=64,256",
    mut_arg("out", |out| out.help(
        "The comparison's folder, with a run folder for each variant. An interrupted comparison \
         goes on from here [default: runs/compare]"
    ))
)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,
    /// Changes to the config, with commas between: KEY=VALUE as for --set, or a precision (fp32,
    /// fp16 or bf16, then -32bit, -8bit, -8bit-bnb or -4bit for the optimizer's state). Repeatable;
    /// the first is the baseline [default: fp32, fp16-32bit and fp16-8bit].
    #[arg(long, value_name = "[NAME:]CHANGES")]
    variant: Vec<Variant>,
    /// Add a variant for each value of a key. Several sweeps give every combination. The baseline
    /// is the first --variant, or else fp32.
    #[arg(long, value_name = "KEY=VALUE,VALUE,...")]
    sweep: Vec<Sweep>,
    /// Train every variant with this many seeds, to tell whether its gap is more than noise.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    seeds: u32,
    /// Exit with 1 unless every variant ends with a validation loss this near to the baseline's.
    #[arg(long, value_name = "NATS", value_parser = distance, allow_negative_numbers = true)]
    max_gap: Option<f64>,
    /// Print one JSON object in place of the table.
    #[arg(long)]
    json: bool,
    #[arg(long, default_value_t, help = DeviceChoice::NAMES)]
    device: DeviceChoice,
    /// Refuse to start if a variant's memory plan is over this size, such as 8GiB, or `unlimited`
    /// [default: what the device has].
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory: Option<MemoryLimit>,
}

fn distance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&gap| gap >= 0.0).ok_or("expected a number of 0 or more")
}

pub fn run(args: Args) -> Result<(), Failure> {
    crate::devices::check(args.device)?;
    let (sources, limit) = (args.config.sources(), args.memory.unwrap_or_default());
    let study = Study::new(&sources, &args.variant, &args.sweep, args.seeds, args.device, limit)?;
    let program = env::current_exe()
        .map_err(|cause| Failure::Run(format!("cannot find neox8's own file: {cause}")))?;
    let worker = || {
        let mut command = Command::new(&program);
        command.arg(WORKER);
        command
    };
    let comparison = study.run(worker, |line| note(line))?;
    if args.json {
        result(serde_json::json!(comparison));
    } else {
        result(&comparison);
    }
    let is_result = !args.json && comparison.noise.iter().any(|noise| noise.test.is_some());
    comparison.verdicts().iter().for_each(if is_result { result } else { note });
    comparison.remarks().iter().for_each(note);
    let page = Report::page_in(&study.folder);
    report::write(&Report::read(&[&study.folder])?, &page)?;
    note(format_args!("wrote {}", page.display()));
    verdict(&comparison, args.max_gap)
}

fn verdict(comparison: &Comparison, max_gap: Option<f64>) -> Result<(), Failure> {
    let with = |status| comparison.variants.iter().find(|variant| variant.status == status);
    if with(Status::Unfinished).is_some() {
        note("the same command goes on with the variants that are unfinished");
    }
    if let Some(failed) = with(Status::Failed) {
        let problem = failed.problem.as_deref().unwrap_or_default();
        return Err(Failure::Run(format!("variant `{}` failed: {problem}", failed.name)));
    }
    match max_gap.map(|max_gap| (max_gap, comparison.beyond(max_gap))) {
        Some((max_gap, beyond)) if !beyond.is_empty() => {
            Err(Failure::Run(format!("--max-gap {max_gap}: {}", beyond.join("; "))))
        }
        _ => Ok(()),
    }
}

//! What precision monitoring adds to a run: its readings are timed among the steps of that run.

use std::time::Instant;

use burn_lowbit::MonitorConfig;
use clap::Parser;
use neox_device::DeviceChoice;
use neox_train::Trainer;
use neox8_benches::{BNB_125M, FP16, Result, SMALL, VOCAB, run, windows};

#[global_allocator]
static ALLOCATOR: neox_alloc::Allocator = neox_alloc::Allocator;

/// The most that monitoring may add.
const TARGET: f64 = 0.02;

/// A name, a config, its overrides and its vocabulary.
const MODELS: [(&str, &str, &str, usize); 4] = [
    ("tiny", SMALL, "hidden_size=64 seq_length=32 use_bnb_optimizer=true", 512),
    ("demo", include_str!("../configs/demo.yml"), "", 512),
    ("laptop", include_str!("../configs/laptop.yml"), "", 512),
    (
        "125m",
        BNB_125M,
        "train_micro_batch_size_per_gpu=1 seq_length=256 checkpoint_activations=false",
        VOCAB,
    ),
];

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu", help = DeviceChoice::NAMES)]
    device: DeviceChoice,
    /// One model only: tiny, demo, laptop or 125m.
    #[arg(long, value_parser = MODELS.map(|(name, ..)| name))]
    only: Option<String>,
    /// Overrides of its config, as KEY=VALUE.
    set: Vec<String>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result {
    // SAFETY: no other thread has started.
    unsafe { neox_alloc::keep_memory_between_steps() };
    let args = Args::parse();
    let (_, device) = args.device.open(0)?;
    let interval = MonitorConfig::new().interval;
    println!(
        "| Model | Tokens a step | Step, ms | Reading, ms | Cost at the interval | Cost of 1000 steps |"
    );
    println!("{}|", "|---".repeat(6));
    let mut worst = 0.0f64;
    for (name, config, overrides, vocab) in MODELS {
        if args.only.as_ref().is_some_and(|only| only != name) {
            continue;
        }
        // Each step is read, and the first few, which compile kernels, are left out.
        let steady = "fp16=null quantization.monitor.interval=1";
        let run = run(config, &[FP16, steady, overrides, &args.set.join(" ")])?;
        let tokens: Vec<_> = (0..1u32 << 16).map(|i| i.wrapping_mul(i) % vocab as u32).collect();
        let mut trainer = Trainer::new(&run, vocab, &device)?;
        let (mut steps, mut readings, begun) = (Vec::new(), Vec::new(), Instant::now());
        for step in 1.. {
            let batches = vec![windows(&tokens, &run, step, &device); run.batch.accumulation];
            let started = Instant::now();
            let gradients = trainer.gradients(step, &batches, drop);
            let report;
            (trainer, report) = trainer.update(run.schedule.lr, gradients)?;
            device.sync()?;
            let whole = started.elapsed();
            if !report.loss.is_finite() {
                return Err(format!("step {step} is not training: {report:?}").into());
            }
            if let Some(reading) = report.reading.filter(|reading| reading.update > 2) {
                steps.push((whole - reading.elapsed).as_secs_f64() * 1e3);
                readings.push(reading.elapsed.as_secs_f64() * 1e3);
            }
            if steps.len() >= 5 && begun.elapsed().as_secs() >= 5 {
                break;
            }
        }
        let [step, reading] =
            [steps, readings].map(|times| times.iter().sum::<f64>() / times.len() as f64);
        let due = (1..=1000).filter(|&update| MonitorConfig::new().is_due(update)).count();
        let costs =
            [1.0 / interval as f64, due as f64 / 1000.0].map(|share| share * reading / step);
        let [steady, early] = costs.map(|cost| format!("{:.3}%", cost * 100.0));
        let tokens = run.batch.global() * run.batch.seq_length;
        println!("| {name} | {tokens} | {step:.1} | {reading:.2} | {steady} | {early} |");
        worst = worst.max(costs[1]);
    }
    if worst < TARGET { Ok(()) } else { Err("monitoring costs 2% or more".into()) }
}

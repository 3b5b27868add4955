//! Times neox8's training step on the 125M shape, and prints one line of JSON. `benches/run` sets
//! it beside PyTorch.

use std::time::Instant;

use burn::tensor::Device;
use clap::Parser;
use neox_train::{Trainer, peak_resident_bytes};
use neox8_benches::{BNB_125M, Result, VOCAB, random_batch, run};

/// As in the `neox8` binary.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The loss scale settles within this many steps.
const MOST_SKIPS: u64 = 16;

#[derive(Parser)]
struct Args {
    /// The length of the one sequence in a step.
    #[arg(long, default_value_t = 1024)]
    tokens: usize,
    /// Steps to time, after one to warm up.
    #[arg(long, default_value_t = 3)]
    steps: usize,
    /// Overrides of bnb_125M.yml, as KEY=VALUE.
    set: Vec<String>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result {
    let args = Args::parse();
    let run = run(BNB_125M, &["checkpoint_activations=false", &args.set.join(" ")])?;
    let device = Device::flex();
    let mut trainer = Trainer::new(&run, VOCAB, &device)?;

    let mut timings = Vec::new();
    for step in 1.. {
        if timings.len() == args.steps {
            break;
        }
        let batch = random_batch(args.tokens, step, &device);
        let updates = trainer.optimizer.updates();
        let started = Instant::now();
        let gradients = trainer.gradients(step, &[batch]);
        let backward_done = Instant::now();
        let report;
        (trainer, report) = trainer.update(run.schedule.lr, gradients)?;
        let timing = (started.elapsed().as_secs_f64(), backward_done.elapsed().as_secs_f64());
        if !report.loss.is_finite() || step > updates + MOST_SKIPS {
            return Err(format!("step {step} is not training: {report:?}").into());
        }
        // The first update is a warm-up, and a skipped step does less work.
        if updates > 0 && trainer.optimizer.updates() > updates {
            timings.push(timing);
        }
    }

    let (steps, updates): (Vec<f64>, Vec<f64>) = timings.into_iter().unzip();
    let report = serde_json::json!({
        "parameters": neox_model::parameter_count(&run.model, VOCAB) as u64,
        "tokens": args.tokens,
        "step_seconds": steps,
        "optimizer_seconds": updates,
        "peak_bytes": peak_resident_bytes(),
    });
    println!("{report}");
    Ok(())
}

//! Times neox8's training step, and prints one line of JSON, as `peer.py` does for PyTorch's.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use burn::tensor::Device;
use burn_lowbit::optim::Footprint;
use clap::{Parser, ValueEnum};
use neox_config::{Run, Update};
use neox_device::{DeviceChoice, DeviceFacts, PeakMemory};
use neox_metrics::Phase;
use neox_model::optimizer;
use neox_train::Trainer;
use neox8_benches::{BNB_125M, Result, VOCAB, random_batch, run, tokens_of, windows};

/// As in the `neox8` binary.
#[global_allocator]
static ALLOCATOR: neox_alloc::Allocator = neox_alloc::Allocator;

/// The loss scale settles within this many steps.
const MOST_SKIPS: u64 = 16;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "cpu", help = DeviceChoice::NAMES)]
    device: DeviceChoice,
    /// The model.
    #[arg(long, default_value = "125m")]
    shape: Shape,
    /// The sequences in a step.
    #[arg(long, default_value = "1")]
    samples: NonZeroUsize,
    /// The length of a sequence.
    #[arg(long, default_value = "1024")]
    tokens: NonZeroUsize,
    /// Steps to time, after one to warm up.
    #[arg(long, default_value = "3")]
    steps: NonZeroUsize,
    /// The prefix of a .bin/.idx pair to take the tokens from, in place of random ones.
    #[arg(long)]
    corpus: Option<PathBuf>,
    /// Time only the optimizer, and report the bytes that it must move.
    #[arg(long)]
    optimizer_only: bool,
    /// Overrides of bnb_125M.yml, as KEY=VALUE. `checkpoint_activations=true` recomputes.
    set: Vec<String>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shape {
    /// That of bnb_125M.yml.
    #[value(name = "125m")]
    Neox125M,
    /// That of pythia-14m.
    #[value(name = "14m")]
    Pythia14M,
    /// That of pythia-1b, whose heads have 256 elements.
    #[value(name = "1b")]
    Pythia1B,
}

impl Args {
    fn run(&self) -> Result<Run> {
        let Self { samples, tokens, .. } = self;
        let shape = match self.shape {
            Shape::Neox125M => "",
            Shape::Pythia14M => {
                "num_layers=6 hidden_size=128 num_attention_heads=4 rotary_pct=0.25 \
                 gpt_j_residual=true"
            }
            Shape::Pythia1B => {
                "num_layers=16 hidden_size=2048 num_attention_heads=8 rotary_pct=0.25 \
                 gpt_j_residual=true"
            }
        };
        let batch = format!(
            "train_micro_batch_size_per_gpu={samples} seq_length={tokens} \
             max_position_embeddings={tokens} checkpoint_activations=false"
        );
        run(BNB_125M, &[shape, &batch, &self.set.join(" ")])
    }
}

/// The time at which the device has finished all that it was given.
fn now(device: &Device) -> Result<Instant> {
    device.sync()?;
    Ok(Instant::now())
}

/// The operations in a step's matrix products, forward and backward. Causal attention counts for
/// half, and recomputation for nothing.
fn model_flops(run: &Run) -> f64 {
    let Run { model, batch, .. } = run;
    let [layers, hidden, inner, length, samples] =
        [model.layers, model.hidden, model.intermediate, batch.seq_length, batch.global()]
            .map(|n| n as f64);
    let multiply_adds = hidden * (layers * (4.0 * hidden + 2.0 * inner + length) + VOCAB as f64);
    6.0 * multiply_adds * length * samples
}

/// The least traffic of an update: gradients are read twice, and all else is read and written.
fn optimizer_bytes(footprint: Footprint) -> usize {
    let Footprint { parameters, weights, remainders, moments, .. } = footprint;
    // A weight with a master copy is only written.
    let unread = if remainders >= parameters * size_of::<f32>() { weights } else { 0 };
    2 * weights + 2 * (weights + remainders + moments) - unread
}

fn main() -> Result {
    // SAFETY: no other thread has started.
    unsafe { neox_alloc::keep_memory_between_steps() };
    let args = Args::parse();
    let run = args.run()?;
    if args.optimizer_only && run.optimizer.update == Update::InBackward {
        return Err("an update in the backward pass cannot be timed alone".into());
    }
    let (choice, device) = args.device.open(0)?;
    let mut trainer = Trainer::new(&run, VOCAB, &device)?;
    let mut memory = PeakMemory::new(choice, &device);

    let text = args.corpus.as_deref().map(tokens_of).transpose()?;

    let mut seconds = Vec::new();
    for step in 1.. {
        if seconds.len() == args.steps.get() {
            break;
        }
        let batch = match &text {
            Some(tokens) => windows(tokens, &run, step, &device),
            None => random_batch(run.batch.micro, run.batch.seq_length, step, &device),
        };
        let batches = vec![batch; run.batch.accumulation];
        let updates = trainer.optimizer.updates();
        let started = now(&device)?;
        let mut update_started = None;
        let enter = |phase| {
            // Asking a GPU's allocator waits for its queue of launches, so timed steps do not.
            if phase == Phase::Optimizer && updates == 0 {
                memory.update();
            }
            if phase == Phase::Optimizer && args.optimizer_only {
                update_started = Some(now(&device));
            }
        };
        let report;
        (trainer, report) = trainer.step(step, run.schedule.lr, &batches, enter)?;
        if let Some(warning) = trainer.take_warning() {
            return Err(warning.into());
        }
        let started = update_started.unwrap_or(Ok(started))?;
        let ended = now(&device)?;
        memory.update();
        if !report.loss.is_finite() || step > updates + MOST_SKIPS {
            return Err(format!("step {step} is not training: {report:?}").into());
        }
        // The first update is a warm-up, and a skipped step does less work.
        if updates > 0 && trainer.optimizer.updates() > updates {
            seconds.push((ended - started).as_secs_f64());
        }
    }

    let (dtype, head_size) = (optimizer::precision(&run).dtype(), run.model.head_size());
    let mut report = serde_json::json!({
        "products": DeviceFacts::of(choice, &device).products,
        "slow_attention": lowbit_kernels::slow_attention(&device, dtype, head_size),
        "parameters": run.model.parameter_count(VOCAB) as u64,
        "tokens": run.batch.global() * run.batch.seq_length,
        "seconds": seconds,
        "peak_bytes": memory.update(),
    });
    if args.optimizer_only {
        report["optimizer_bytes"] = optimizer_bytes(trainer.optimizer.footprint()).into();
    } else {
        report["model_flops"] = model_flops(&run).into();
    }
    println!("{report}");
    Ok(())
}

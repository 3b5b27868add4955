//! Times neox8's training step on the 125M shape at 1 x 1024 tokens, and prints one line of JSON.
//! `benches/run` sets it beside PyTorch.

use std::error::Error;
use std::time::Instant;

use neox_config::{Config, Sources};
use neox_model::{RandomKey, TokenBatch};
use neox_train::{DeviceChoice, Trainer, peak_resident_bytes};

/// As in the `neox8` binary.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const VOCAB: usize = 50_304;
const TOKENS: usize = 1024;
const TIMED_STEPS: usize = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let sources = Sources {
        set: vec!["checkpoint_activations=false".to_owned()],
        // A run must name these. The tokens below are random, so neither is opened.
        data: Some("unused".into()),
        tokenizer: Some("bytes".to_owned()),
        ..Sources::default()
    };
    let run = Config::load_text("bnb_125M.yml", include_str!("../configs/bnb_125M.yml"), &sources)?
        .run()?;
    let (_, device) = DeviceChoice::Cpu.open()?;
    let mut trainer = Trainer::new(&run, VOCAB, &device)?;

    let mut timings = Vec::new();
    for step in 1.. {
        let key = RandomKey::new(step);
        let tokens: Vec<u32> =
            (0..=TOKENS as u64).map(|i| (key.bits(i) % VOCAB as u64) as u32).collect();
        let updates = trainer.optimizer.updates();
        let started = Instant::now();
        let gradients = trainer.gradients(step, &[TokenBatch::new(&tokens, TOKENS, &device)]);
        let backward_done = Instant::now();
        let report;
        (trainer, report) = trainer.update(run.schedule.lr, gradients)?;
        let timing = (started.elapsed().as_secs_f64(), backward_done.elapsed().as_secs_f64());
        if !report.loss.is_finite() || step > 20 {
            return Err(format!("step {step} is not training: {report:?}").into());
        }
        // The first update is a warm-up, and a skipped step does less work.
        if updates > 0 && trainer.optimizer.updates() > updates {
            timings.push(timing);
        }
        if timings.len() == TIMED_STEPS {
            break;
        }
    }

    let (steps, updates): (Vec<f64>, Vec<f64>) = timings.into_iter().unzip();
    let report = serde_json::json!({
        "parameters": neox_model::parameter_count(&run.model, VOCAB) as u64,
        "tokens": TOKENS,
        "step_seconds": steps,
        "optimizer_seconds": updates,
        "peak_bytes": peak_resident_bytes(),
    });
    println!("{report}");
    Ok(())
}

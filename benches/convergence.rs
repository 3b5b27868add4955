//! Trains a small model on WikiText-2 in each format, from three seeds, and compares the final
//! validation losses with that of FP32 and 32-bit Adam.

mod muon;
mod rare;
mod spikes;

use std::cmp::Reverse;

use burn::module::Module;
use burn::tensor::Device;
use burn_lowbit::StepReport;
use clap::Parser;
use neox_config::Run;
use neox_model::{GptNeox, TokenBatch};
use neox_train::Trainer;
use neox8_benches::{BF16, FP16, FP32, Result, SMALL, VOCAB, run, wikitext, windows};
use rayon::prelude::*;

#[global_allocator]
static ALLOCATOR: neox_alloc::Allocator = neox_alloc::Allocator;

const SEEDS: [u32; 3] = [1, 2, 3];
/// With the whole vocabulary, the head would take nine tenths of the time.
const KEPT_TOKENS: usize = 4096;

/// A name, a precision, a weight format and a state format. The first is the reference.
const SETUPS: [(&str, &str, &str, &str); 8] = [
    ("FP32", FP32, "master", "32bit"),
    ("FP16", FP16, "corrected", "8bit"),
    ("BF16", BF16, "stochastic", "8bit"),
    ("FP32", FP32, "master", "8bit"),
    ("FP16", FP16, "master", "8bit-bnb"),
    ("FP16", FP16, "corrected", "4bit"),
    ("BF16", BF16, "master", "32bit"),
    ("BF16", BF16, "corrected", "8bit"),
];

/// A name and overrides, on top of FP16's defaults. The first is the reference.
const INT8_SETUPS: [(&str, &str); 3] = [
    ("None", ""),
    ("All three", "quantization.matmul=int8"),
    (
        "All but the weight's gradient",
        "quantization.matmul=int8 quantization.int8.weight_gradient=float",
    ),
];

/// A name and overrides. The first is the reference.
const LEAN_SETUPS: [(&str, &str); 3] = [
    ("FP32, 32-bit AdamW", ""),
    (
        "Update in the backward pass",
        "precision=fp16 quantization.state=8bit quantization.update=in_backward",
    ),
    ("`lean`", "precision=fp16 recipe=lean checkpoint_activations=false"),
];

#[derive(clap::Args)]
#[group(multiple = false)]
struct Study {
    /// Compare INT8 products with FP16's, and not the formats of weights and state.
    #[arg(long)]
    int8: bool,
    /// Compare INT8 products with FP32 at the whole vocabulary, with the loss of rare tokens apart.
    #[arg(long)]
    rare: bool,
    /// Compare Muon with AdamW, each at its best learning rate.
    #[arg(long)]
    muon: bool,
    /// Compare the update in the backward pass, and the `lean` recipe, with FP32.
    #[arg(long)]
    lean: bool,
    /// Plant spikes in the data, and compare late clipping with exact clipping and with none.
    #[arg(long)]
    spikes: bool,
    /// Compare FP32 with a run that has these overrides, such as "recipe=lean warmup=0". May be repeated.
    #[arg(long)]
    with: Vec<String>,
}

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    study: Study,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Numbers the tokens by how often they occur in the first text. All the rare ones share an id.
fn shrink_vocabulary(texts: [Vec<u32>; 2]) -> [Vec<u32>; 2] {
    let mut counts = vec![0; VOCAB];
    texts[0].iter().for_each(|&token| counts[token as usize] += 1);
    let mut by_count: Vec<usize> = (0..VOCAB).collect();
    by_count.sort_by_key(|&token| Reverse(counts[token]));
    let mut ids = vec![0; VOCAB];
    for (rank, token) in by_count.into_iter().enumerate() {
        ids[token] = rank.min(KEPT_TOKENS - 1) as u32;
    }
    texts.map(|text| text.into_iter().map(|token| ids[token as usize]).collect())
}

/// The mean loss over all of `valid`, in the run's own precision, after training on `train`.
fn final_loss(run: &Run, train: &[u32], valid: &[u32]) -> Result<f64> {
    loss_after(run, |step, device| windows(train, run, step, device), drop, valid)
}

/// The same after training on each step's `batch`, and showing `watch` each step's report.
fn loss_after(
    run: &Run,
    batch: impl Fn(u64, &Device) -> TokenBatch,
    watch: impl FnMut(StepReport),
    valid: &[u32],
) -> Result<f64> {
    let (model, device) = (trained(run, KEPT_TOKENS, batch, watch)?, Device::flex());
    let positions = run.batch.seq_length;
    let loss = |tokens| {
        model.loss(&TokenBatch::new(tokens, positions, &device), None).into_scalar::<f64>()
    };
    let losses: Vec<f64> = valid.chunks_exact(8 * (positions + 1)).map(loss).collect();
    Ok(losses.iter().sum::<f64>() / losses.len() as f64)
}

fn trained(
    run: &Run,
    vocab: usize,
    batch: impl Fn(u64, &Device) -> TokenBatch,
    mut watch: impl FnMut(StepReport),
) -> Result<GptNeox> {
    let device = Device::flex();
    let mut trainer = Trainer::new(run, vocab, &device)?;
    for step in 1..=run.steps.train {
        let report;
        let lr = run.schedule.rate(trainer.optimizer.updates());
        (trainer, report) = trainer.step(step, lr, &[batch(step, &device)], drop)?;
        watch(report);
    }
    Ok(trainer.model.valid())
}

/// Each setup's cells in the table, and its overrides.
fn setups(study: &Study) -> (&'static str, Vec<(String, String)>) {
    let formats = |(name, precision, weights, state)| {
        let settings =
            format!("{precision} quantization.weights={weights} quantization.state={state}");
        (format!("{name} | {weights} | {state}"), settings)
    };
    let products = |(name, settings): (&str, &str)| {
        (name.to_owned(), format!("{} {settings}", formats(SETUPS[1]).1))
    };
    match study {
        Study { int8: true, .. } => ("INT8 products", INT8_SETUPS.map(products).into()),
        Study { lean: true, .. } => {
            ("Setup", LEAN_SETUPS.map(|(a, b)| (a.into(), b.into())).into())
        }
        Study { with, .. } if !with.is_empty() => {
            let own = with.iter().map(|it| (format!("`{it}`"), it.clone()));
            (
                "Setup",
                [(LEAN_SETUPS[0].0.to_owned(), String::new())].into_iter().chain(own).collect(),
            )
        }
        _ => ("Precision | Weights | State", SETUPS.map(formats).into()),
    }
}

fn main() -> Result {
    let Args { study, .. } = Args::parse();
    let (columns, setups) = setups(&study);
    let texts = [wikitext("test")?, wikitext("valid")?];
    if study.rare {
        return rare::compare(&texts[0], &texts[1]);
    }
    let [train, valid] = shrink_vocabulary(texts);
    if study.muon {
        return muon::sweep(|run| final_loss(run, &train, &valid));
    } else if study.spikes {
        return spikes::compare(&train, &valid);
    }
    println!("| {columns} | Loss by seed | Mean against the first | Worst seed |");
    println!("{}|", "|---".repeat(columns.split('|').count() + 3));
    let mut reference = None;
    for (cells, settings) in setups {
        let loss =
            |seed| final_loss(&run(SMALL, &[&settings, &format!("seed={seed}")])?, &train, &valid);
        let losses: Vec<f64> = SEEDS.into_par_iter().map(loss).collect::<Result<_>>()?;
        let reference = reference.get_or_insert(losses.clone());
        let excess: Vec<f64> =
            losses.iter().zip(reference).map(|(loss, base)| 100.0 * (loss / *base - 1.0)).collect();
        let mean = excess.iter().sum::<f64>() / excess.len() as f64;
        let worst =
            excess.into_iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(f64::NAN);
        let losses: Vec<String> = losses.iter().map(|loss| format!("{loss:.4}")).collect();
        println!("| {cells} | {} | {mean:+.2}% | {worst:+.2}% |", losses.join(", "));
    }
    Ok(())
}

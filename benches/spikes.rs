//! Plants batches with huge gradients in the data, and compares how each kind of clipping recovers.

use burn::tensor::Device;
use burn_lowbit::{StepOutcome, StepReport};
use neox_model::TokenBatch;
use neox8_benches::{Result, SMALL, run, windows};
use rayon::prelude::*;

use crate::{KEPT_TOKENS, SEEDS, loss_after};

const STEPS: u64 = 400;
/// The first step of each spike. A spike's samples only repeat one rare token, as a corrupt file might.
const SPIKES: [u64; 3] = [100, 200, 300];
const SPIKE_STEPS: u64 = 3;
/// The training loss of so many steps after each spike shows the recovery.
const AFTER: u64 = 30;

/// They are in FP32, where no overflow can skip a spike.
const CLIPPINGS: [(&str, &str); 3] =
    [("Exact", ""), ("Late", "quantization.update=in_backward"), ("None", "gradient_clipping=0")];

pub fn compare(train: &[u32], valid: &[u32]) -> Result {
    println!("| Clipping | Largest norm | Loss after a spike | Final loss by seed | Mean |");
    println!("|---|---|---|---|---|");
    for (name, settings) in CLIPPINGS {
        let trials: Vec<_> = SEEDS
            .into_par_iter()
            .map(|seed| trial(&format!("{settings} seed={seed} train_iters={STEPS}"), train, valid))
            .collect::<Result<_>>()?;
        let [norm, after, last] = [0, 1, 2]
            .map(|figure| trials.iter().map(|it| it[figure]).sum::<f64>() / trials.len() as f64);
        let by_seed = Vec::from_iter(trials.iter().map(|it| format!("{:.4}", it[2]))).join(", ");
        println!("| {name} | {norm:.1} | {after:.4} | {by_seed} | {last:.4} |");
    }
    Ok(())
}

/// The largest gradient norm, the mean training loss after the spikes, and the final loss.
fn trial(settings: &str, train: &[u32], valid: &[u32]) -> Result<[f64; 3]> {
    let run = &run(SMALL, &[settings])?;
    let batch = |step: u64, device: &Device| match SPIKES
        .iter()
        .position(|&first| (first..first + SPIKE_STEPS).contains(&step))
    {
        None => windows(train, run, step, device),
        Some(number) => {
            let (token, positions) = ((KEPT_TOKENS - 2 - number) as u32, run.batch.seq_length);
            TokenBatch::new(&vec![token; run.batch.micro * (positions + 1)], positions, device)
        }
    };
    let mut reports = Vec::new();
    let last = loss_after(run, batch, |report| reports.push(report), valid)?;
    let norm = |report: &StepReport| match report.outcome {
        StepOutcome::Applied { gradient_norm, .. } => gradient_norm,
        StepOutcome::Skipped { .. } => f64::INFINITY,
    };
    let after = SPIKES.iter().flat_map(|first| first + SPIKE_STEPS..first + SPIKE_STEPS + AFTER);
    let after: f64 = after.map(|step| reports[step as usize - 1].loss).sum();
    let largest = reports.iter().map(norm).fold(0.0, f64::max);
    Ok([largest, after / (AFTER as f64 * SPIKES.len() as f64), last])
}

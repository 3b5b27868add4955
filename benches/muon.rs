//! Sweeps the learning rate of AdamW and of Muon, with Muon on a shorter schedule, and then compares
//! their final validation losses from more seeds, each at its best rate.

use neox_config::Run;
use neox8_benches::{FP16, Result, SMALL, run};
use rayon::prelude::*;

/// The peaks of the schedules. Each decays to a tenth of itself.
const RATES: [f64; 4] = [2e-3, 4e-3, 8e-3, 16e-3];
/// A step's samples, and AdamW's steps: the same tokens in small steps and in larger ones.
const BATCHES: [(usize, u64); 2] = [(4, 1000), (16, 250)];

pub fn sweep(final_loss: impl Fn(&Run) -> Result<f64> + Sync) -> Result {
    let muon = format!("{FP16} optimizer.type=Muon quantization.state=8bit");
    println!("| Optimizer | Steps | Loss at rates {RATES:?} | Best rate | Loss by seed | Mean |");
    println!("|---|---|---|---|---|---|");
    let pair = |(samples, steps)| {
        [("", steps), (&muon, steps * 4 / 5)].map(|(own, steps)| {
            format!("{own} train_micro_batch_size_per_gpu={samples} train_iters={steps}")
        })
    };
    for settings in &BATCHES.map(pair).concat() {
        let losses = |trials: &[(f64, u32)]| -> Result<Vec<f64>> {
            let loss = |(lr, seed): &(f64, u32)| {
                let own = format!("optimizer.params.lr={lr} min_lr={} seed={seed}", lr / 10.0);
                final_loss(&run(SMALL, &[settings, &own])?)
            };
            trials.par_iter().map(loss).collect()
        };
        let by_rate = losses(&RATES.map(|lr| (lr, 1)))?;
        let finite = by_rate.iter().zip(RATES).filter(|(loss, _)| loss.is_finite());
        let (&first, best) =
            finite.min_by(|a, b| a.0.total_cmp(b.0)).ok_or("every rate has diverged")?;
        let by_seed = [vec![first], losses(&[(best, 2), (best, 3)])?].concat();
        let mean = by_seed.iter().sum::<f64>() / by_seed.len() as f64;
        let [by_rate, by_seed] = [by_rate, by_seed]
            .map(|losses| Vec::from_iter(losses.iter().map(|it| format!("{it:.4}"))).join(", "));
        let run = run(SMALL, &[settings])?;
        let tokens = run.batch.global() * run.batch.seq_length;
        let (label, steps) = (run.label(), format!("{} x {tokens}", run.steps.train));
        println!("| {label} | {steps} | {by_rate} | {best} | {by_seed} | {mean:.4} |");
    }
    Ok(())
}

//! Holds INT8 products against FP32 at the whole vocabulary, where an INT8 head could harm rare tokens.

use burn::tensor::Device;
use neox_model::{GptNeox, TokenBatch};
use neox8_benches::{BF16, FP32, Result, SMALL, VOCAB, run, windows};

use crate::{SEEDS, trained};

const STEPS: &str = "train_iters=600";
/// A rare token occurs in the training text, but at most so often.
const RARE: usize = 5;

pub fn compare(train: &[u32], valid: &[u32]) -> Result {
    let mut counts = vec![0; VOCAB];
    train.iter().for_each(|&token| counts[token as usize] += 1);
    let kinds: [&dyn Fn(u32) -> bool; 3] = [
        &|token| counts[token as usize] > RARE,
        &|token| (1..=RARE).contains(&counts[token as usize]),
        &|token| counts[token as usize] == 0,
    ];
    println!("| Products | Seed | All tokens | Common | Rare | Unseen |\n{}|", "|---".repeat(6));
    let in_int8 = format!("{BF16} quantization.state=8bit quantization.matmul=int8");
    for seed in SEEDS {
        for (name, settings) in [("FP32", FP32), ("INT8", &in_int8)] {
            let run = run(SMALL, &[settings, STEPS, &format!("seed={seed}")])?;
            let model =
                trained(&run, VOCAB, |step, device| windows(train, &run, step, device), drop)?;
            let sums =
                kinds.map(|is_counted| nats(&model, valid, run.batch.seq_length, is_counted));
            let all = sums.iter().fold([0.0; 2], |all, it| [all[0] + it[0], all[1] + it[1]]);
            let means: Vec<_> = [all]
                .iter()
                .chain(&sums)
                .map(|[nats, count]| format!("{:.4}", nats / count))
                .collect();
            println!("| {name} | {seed} | {} |", means.join(" | "));
        }
    }
    Ok(())
}

/// The sum of the losses of the targets that are counted, and their number.
fn nats(
    model: &GptNeox,
    text: &[u32],
    positions: usize,
    is_counted: &dyn Fn(u32) -> bool,
) -> [f64; 2] {
    text.chunks_exact(32 * (positions + 1)).fold([0.0; 2], |[nats, count], tokens| {
        let targets = tokens.chunks(positions + 1).flat_map(|sample| &sample[1..]);
        let counted: Vec<_> = targets.map(|&token| is_counted(token)).collect();
        let batch = TokenBatch::masked(tokens, &counted, positions, &Device::flex());
        let more = batch.counted() as f64;
        [nats + more * model.loss(&batch, None).into_scalar::<f64>(), count + more]
    })
}

//! Counts the bytes that training holds for each parameter of the 125M model, as the allocator sees
//! them when a backward pass ends, and at the fullest moment before any update.

use std::alloc::System;

use burn::tensor::Device;
use cap::Cap;
use neox_config::Update;
use neox_metrics::Phase;
use neox_train::Trainer;
use neox8_benches::{BF16, BNB_125M, FP16, FP32, Result, VOCAB, random_batch, run};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

const SETUPS: [(&str, &str, &str); 17] = [
    ("FP16, the defaults", FP16, ""),
    ("BF16, the defaults", BF16, ""),
    ("FP16, master, 32-bit", FP16, "quantization.weights=master quantization.state=32bit"),
    (
        "FP16, master, bitsandbytes' 8-bit",
        FP16,
        "quantization.weights=master quantization.state=8bit-bnb",
    ),
    ("FP16, corrected, 8-bit", FP16, "quantization.weights=corrected"),
    ("FP16, corrected, 4-bit", FP16, "quantization.weights=corrected quantization.state=4bit"),
    (
        "FP16, corrected, 8-bit Lion",
        FP16,
        "quantization.weights=corrected quantization.optimizer=lion",
    ),
    ("BF16, corrected, 8-bit", BF16, "quantization.weights=corrected"),
    ("BF16, stochastic, 8-bit", BF16, "quantization.weights=stochastic"),
    ("BF16, stochastic, 4-bit", BF16, "quantization.weights=stochastic quantization.state=4bit"),
    ("BF16, the defaults, with accumulation", BF16, "gradient_accumulation_steps=2"),
    ("FP32, 8-bit", FP32, ""),
    ("FP16, in the backward pass", FP16, "quantization.update=in_backward"),
    ("BF16, in the backward pass", BF16, "quantization.update=in_backward"),
    ("FP16, factored", FP16, "quantization.second_moment=factored"),
    ("FP16, Muon", FP16, "optimizer.type=Muon"),
    ("FP16, `lean`", FP16, "recipe=lean"),
];

fn main() -> Result {
    let device = Device::flex();
    println!("| Setup | Bytes a parameter | Fullest | Of that, moments |\n|---|---|---|---|");
    for (name, precision, formats) in SETUPS {
        let (run, before) = (run(BNB_125M, &[precision, formats])?, ALLOCATOR.allocated());
        let mut trainer = Trainer::new(&run, VOCAB, &device)?;
        // In the last step, what is held as each update begins.
        let mut held = Vec::new();
        // It is the second update, so that anything which the first allocates and keeps is counted.
        for step in 1.. {
            let batches = vec![random_batch(1, 64, step, &device); run.batch.accumulation];
            held.clear();
            let enter = |phase| {
                held.extend((phase == Phase::Optimizer).then(|| ALLOCATOR.allocated() - before));
            };
            (trainer, _) = trainer.step(step, run.schedule.lr, &batches, enter)?;
            match trainer.optimizer.updates() {
                0 | 1 if step > 20 => return Err(format!("{name}: every step is skipped").into()),
                0 | 1 => {}
                _ => break,
            }
        }
        // In the backward pass, the last update has freed its gradients by then.
        let at_end = match run.optimizer.update {
            Update::AfterBackward => held[0],
            Update::InBackward => ALLOCATOR.allocated() - before,
        };
        let footprint = trainer.optimizer.footprint();
        let [at_end, fullest, moments] =
            [at_end, held.into_iter().fold(0, usize::max), footprint.moments]
                .map(|bytes| bytes as f64 / footprint.parameters as f64);
        println!("| {name} | {at_end:.3} | {fullest:.3} | {moments:.3} |");
    }
    Ok(())
}

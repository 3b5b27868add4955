//! Counts the bytes that training holds for each parameter of the 125M model, as the allocator sees
//! them between a backward pass and its update.

use std::alloc::System;

use burn::tensor::Device;
use cap::Cap;
use neox_train::Trainer;
use neox8_benches::{BF16, BNB_125M, FP16, FP32, Result, VOCAB, random_batch, run};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

const SETUPS: [(&str, &str, &str); 12] = [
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
];

fn main() -> Result {
    let device = Device::flex();
    println!("| Setup | Bytes a parameter | Of that, moments |\n|---|---|---|");
    for (name, precision, formats) in SETUPS {
        let (run, before) = (run(BNB_125M, &[precision, formats])?, ALLOCATOR.allocated());
        let mut trainer = Trainer::new(&run, VOCAB, &device)?;
        let gradients = |trainer: &Trainer, step| {
            let batches = vec![random_batch(1, 64, step, &device); run.batch.accumulation];
            trainer.gradients(step, &batches, drop)
        };
        // So that anything which an update allocates and keeps is counted.
        for step in 1.. {
            let sums = gradients(&trainer, step);
            (trainer, _) = trainer.update(run.schedule.lr, sums)?;
            match trainer.optimizer.updates() {
                0 if step > 20 => return Err(format!("{name}: every step is skipped").into()),
                0 => {}
                _ => break,
            }
        }
        let sums = gradients(&trainer, 0);
        let held = ALLOCATOR.allocated() - before;
        drop(sums);
        let footprint = trainer.optimizer.footprint();
        let [held, moments] =
            [held, footprint.moments].map(|n| n as f64 / footprint.parameters as f64);
        println!("| {name} | {held:.3} | {moments:.3} |");
    }
    Ok(())
}

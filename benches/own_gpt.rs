//! Trains the GPT of examples/gpt.rs, and the same model in plain Burn, under the stock `Learner`.
//! Each run is a process of its own, and they take turns.

#[expect(dead_code)]
#[path = "../examples/gpt.rs"]
mod example;

use std::process::Command;
use std::time::Instant;

use burn::module::Module;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{
    Embedding, EmbeddingConfig, Initializer, LayerNorm, LayerNormConfig, Linear, LinearConfig,
};
use burn::optim::AdamWConfig;
use burn::tensor::{Device, Int, Tensor};
use burn::train::{
    InferenceStep, Learner, LearnerModel, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_lowbit::Precision;
use example::*;
use neox8_benches::Result;

const STEPS: usize = 20;
const ROUNDS: usize = 3;
/// The first is the example. The peer's best speed and best memory may come from different runs.
const RUNS: [&str; 4] =
    ["burn-lowbit, FP16", "burn-lowbit, FP32", "Burn, FP32", "Burn, FP32, with checkpointing"];

#[derive(Module, Debug)]
struct Plain {
    tokens: Embedding,
    positions: Embedding,
    blocks: TransformerEncoder,
    norm: LayerNorm,
    head: Linear,
}

impl Plain {
    fn new(device: &Device) -> Self {
        let normal = Initializer::Normal { mean: 0.0, std: 0.02 };
        let table = |rows| EmbeddingConfig::new(rows, WIDTH).with_initializer(normal.clone());
        let blocks = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, HEADS, BLOCKS)
            .with_norm_first(true)
            .with_dropout(0.0)
            .with_initializer(normal.clone());
        let head = LinearConfig::new(WIDTH, BYTES).with_bias(false);
        Self {
            tokens: table(BYTES).init(device),
            positions: table(LENGTH).init(device),
            blocks: blocks.init(device),
            norm: LayerNormConfig::new(WIDTH).init(device),
            head: head.with_initializer(normal).init(device),
        }
    }

    fn loss(&self, Batch { inputs, targets }: Batch) -> Tensor<1> {
        let ([samples, length], device) = (inputs.dims(), inputs.device());
        let positions = Tensor::<1, Int>::arange(0..length as i64, &device).unsqueeze();
        let x = self.tokens.forward(inputs) + self.positions.forward(positions);
        let mask = generate_autoregressive_mask(samples, length, &device);
        let x = self.blocks.forward(TransformerEncoderInput::new(x).mask_attn(mask));
        let logits = self.head.forward(self.norm.forward(x)).flatten(0, 1);
        CrossEntropyLossConfig::new().init(&device).forward(logits, targets.flatten(0, 1))
    }
}

impl TrainStep for Plain {
    type Input = Batch;
    type Output = Loss;

    fn step(&self, batch: Batch) -> TrainOutput<Loss> {
        let loss = self.loss(batch);
        TrainOutput::new(self, loss.backward(), Loss(loss.inner()))
    }
}

impl InferenceStep for Plain {
    type Input = Batch;
    type Output = Loss;

    fn step(&self, batch: Batch) -> Loss {
        Loss(self.loss(batch))
    }
}

/// Prints the parameters, the last loss, the tokens a second and the peak of resident memory.
fn measure<M>(
    checkpoints: bool,
    learner: impl FnOnce(&SupervisedTraining<M>) -> Result<Learner<M>>,
) -> Result
where
    M: LearnerModel + TrainStep<Input = Batch> + InferenceStep<Input = Batch, Output = Loss>,
{
    let folder = tempfile::tempdir()?;
    let mut training =
        SupervisedTraining::new(&folder, loader(STEPS), loader(0)).with_application_logger(None);
    if checkpoints {
        training = training.gradient_checkpointing();
    }
    let (learner, started) = (learner(&training)?, Instant::now());
    let model = training.launch(learner).model;
    let speed = (STEPS * BATCH * LENGTH) as f64 / started.elapsed().as_secs_f64();
    let peak = neox_device::peak_resident_bytes() >> 20;
    let batch = loader(1).to_device(&Device::flex()).iter().next().ok_or("no batch")??;
    let loss: f32 = InferenceStep::step(&model, batch).0.into_scalar();
    println!("{} {loss} {speed} {peak}", model.num_params());
    Ok(())
}

fn run_here(run: usize) -> Result {
    let (device, checkpoints) = (Device::flex().autodiff(), run == 3);
    let device = if checkpoints { device.gradient_checkpointing() } else { device };
    device.seed(1);
    if run < 2 {
        let config = optimizer().with_precision([Precision::Fp16, Precision::Fp32][run]);
        measure(false, |it| Ok(config.learner(Gpt::new(&device), RATE, it.interrupter())?))
    } else {
        let adam = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01);
        measure(checkpoints, |_| Ok(Learner::new(Plain::new(&device), adam.init(), RATE)))
    }
}

fn main() -> Result {
    if let Some(run) = std::env::args().nth(1).and_then(|it| it.parse().ok()) {
        return run_here(run);
    }
    let mut figures = RUNS.map(|_| [const { Vec::<f64>::new() }; 4]);
    for run in (0..RUNS.len()).cycle().take(ROUNDS * RUNS.len()) {
        let output = Command::new(std::env::current_exe()?).arg(run.to_string()).output()?;
        let printed = String::from_utf8(output.stdout)?;
        let last = printed.lines().last().filter(|_| output.status.success());
        let last = last.ok_or_else(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
        for (all, word) in figures[run].iter_mut().zip(last.split(' ')) {
            all.push(word.parse()?);
        }
    }
    let median = |mut all: Vec<f64>| *all.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
    let medians = figures.map(|run| run.map(median));
    println!("| Run | Parameters | Loss | Tokens/s | Peak, MiB |\n|---|---|---|---|---|");
    for (name, [parameters, loss, speed, peak]) in RUNS.iter().zip(medians) {
        println!("| {name} | {parameters} | {loss:.2} | {speed:.0} | {peak} |");
    }
    let [[.., speed, peak], _, plain, checkpointing] = medians;
    let (speed, memory) =
        (speed / plain[2].max(checkpointing[2]), peak / plain[3].min(checkpointing[3]));
    println!(
        "The example has {speed:.2} times Burn's best speed, in {memory:.2} of its least memory."
    );
    Ok(())
}

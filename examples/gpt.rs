//! A small GPT of one's own, made of burn-lowbit's layers and trained by Burn's stock `Learner`, in
//! FP16 with 8-bit AdamW. It learns the bytes of this file.
//!
//! Run it with `cargo run --release --example gpt`.

use std::error::Error;
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::module::Module;
use burn::tensor::{Device, ExecutionError, Int, Tensor, TensorData};
use burn::train::metric::{Adaptor, LossInput, LossMetric};
use burn::train::{InferenceStep, ItemLazy, SupervisedTraining};
use burn_lowbit::nn::*;
use burn_lowbit::{AdamWConfig, LossScalerConfig, LossStep, LowbitConfig, Precision};

pub(crate) const BYTES: usize = 256;
pub(crate) const WIDTH: usize = 256;
pub(crate) const HEADS: usize = 4;
pub(crate) const BLOCKS: usize = 4;
pub(crate) const LENGTH: usize = 256;
pub(crate) const BATCH: usize = 8;
pub(crate) const RATE: f64 = 1e-3;
const TEXT: &[u8] = include_bytes!("gpt.rs");

#[derive(Module, Debug)]
struct Block {
    attention_norm: Norm,
    attention: Attention,
    mlp_norm: Norm,
    widen: Linear,
    narrow: Linear,
}

impl Block {
    fn new(device: &Device) -> Self {
        Self {
            attention_norm: NormConfig::new(WIDTH).init(device),
            attention: AttentionConfig::new(WIDTH, HEADS).init(device),
            mlp_norm: NormConfig::new(WIDTH).init(device),
            widen: LinearConfig::new(WIDTH, 4 * WIDTH).init(device),
            narrow: LinearConfig::new(4 * WIDTH, WIDTH).init(device),
        }
    }

    fn forward(&self, x: Tensor<3>, sequences: &Sequences) -> Tensor<3> {
        let (normalized, x) = self.attention_norm.branch(x);
        let x =
            self.attention.dense.forward_onto(self.attention.mix(normalized, sequences, None), x);
        let (normalized, x) = self.mlp_norm.branch(x);
        self.narrow.forward_onto(activate(self.widen.forward(normalized), Activation::Gelu), x)
    }
}

#[derive(Module, Debug)]
pub(crate) struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: LossHead,
}

impl Gpt {
    pub fn new(device: &Device) -> Self {
        Self {
            tokens: EmbeddingConfig::new(BYTES, WIDTH).init(device),
            positions: EmbeddingConfig::new(LENGTH, WIDTH).init(device),
            blocks: (0..BLOCKS).map(|_| Block::new(device)).collect(),
            norm: NormConfig::new(WIDTH).init(device),
            head: LossHeadConfig::new(WIDTH, BYTES).init(device),
        }
    }

    /// Nothing here names a precision: the layers compute in that of their weights.
    fn loss(&self, Batch { inputs, targets }: Batch) -> Tensor<1> {
        let (dims @ [samples, length], device) = (inputs.dims(), inputs.device());
        let sequences = Sequences::new(0..length, None);
        let positions = sequences.positions(samples * length, &device).reshape(dims);
        let x = add(self.tokens.forward(inputs), self.positions.forward(positions));
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x, &sequences));
        self.head.loss(self.norm.forward(x), targets)
    }
}

/// In place of Burn's `TrainStep`.
impl LossStep for Gpt {
    type Input = Batch;
    type Output = Loss;

    fn step(&self, batch: Batch) -> (Tensor<1>, Loss) {
        let loss = self.loss(batch);
        (loss.clone(), Loss(loss.inner()))
    }
}

impl InferenceStep for Gpt {
    type Input = Batch;
    type Output = Loss;

    fn step(&self, batch: Batch) -> Loss {
        Loss(self.loss(batch))
    }
}

/// What the metrics read. Burn's own outputs would hold all the logits.
pub(crate) struct Loss(pub Tensor<1>);

impl ItemLazy for Loss {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(self)
    }
}

impl Adaptor<LossInput> for Loss {
    fn adapt(&self) -> LossInput {
        LossInput::new(self.0.clone())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub inputs: Tensor<2, Int>,
    pub targets: Tensor<2, Int>,
}

/// Cuts a window of the text at each offset.
pub(crate) struct Windows;

impl Batcher<usize, Batch> for Windows {
    fn batch(&self, offsets: Vec<usize>, device: &Device) -> Batch {
        let windows = |shift: usize| {
            let bytes = offsets.iter().flat_map(|offset| &TEXT[offset + shift..][..LENGTH]);
            let ids = bytes.map(|&byte| i32::from(byte)).collect();
            Tensor::from_data(TensorData::new(ids, [offsets.len(), LENGTH]), device)
        };
        Batch { inputs: windows(0), targets: windows(1) }
    }
}

pub(crate) fn loader(steps: usize) -> Arc<dyn DataLoader<Batch>> {
    let offsets = (0..steps * BATCH).map(|index| index * 7919 % (TEXT.len() - LENGTH));
    DataLoaderBuilder::new(Windows).batch_size(BATCH).build(InMemDataset::new(offsets.collect()))
}

pub(crate) fn optimizer() -> LowbitConfig {
    LowbitConfig::new(AdamWConfig::new())
        .with_precision(Precision::Fp16)
        .with_loss_scale(Some(LossScalerConfig::new().with_initial(1024.0)))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (folder, device) = (tempfile::tempdir()?, Device::flex().autodiff());
    device.seed(1);
    let training = SupervisedTraining::new(&folder, loader(60), loader(1))
        .metrics((LossMetric::new(),))
        .num_epochs(1);
    let learner = optimizer().learner(Gpt::new(&device), RATE, training.interrupter())?;
    let gpt = training.launch(learner).model.into_inner()?;

    let whole_text = (0..TEXT.len() - LENGTH).step_by(LENGTH).collect();
    let loss: f32 = gpt.loss(Windows.batch(whole_text, &device.inner())).into_scalar();
    println!("the loss has fallen from {:.2} to {loss:.2}", (BYTES as f32).ln());
    if loss < 3.3 { Ok(()) } else { Err("the model has not learned".into()) }
}

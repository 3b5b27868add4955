//! Teaches a small convolutional network to tell the direction of noisy stripes, under Burn's stock
//! `Learner`: in FP16 with 8-bit AdamW, and with batch norm kept in FP32. It trains for an epoch,
//! and then resumes from Burn's checkpoint for another.
//!
//! Run it with `cargo run --release --example learner`.

use std::error::Error;
use std::f32::consts::PI;
use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::module::{Module, ParamGroup};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::tensor::activation::relu;
use burn::tensor::{DType, Device, Distribution, Int, Tensor, TensorData};
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{ClassificationOutput, InferenceStep, SupervisedTraining};
use burn_lowbit::{AdamWConfig, Group, LossStep, LowbitConfig, Precision};

const SIDE: usize = 12;
const DIRECTIONS: usize = 8;
const BATCH: usize = 32;
const STEPS_PER_EPOCH: usize = 40;

#[derive(Module, Debug)]
struct Network {
    first: Conv2d,
    norm: BatchNorm,
    second: Conv2d,
    head: Linear,
}

impl Network {
    fn new(device: &Device) -> Self {
        Self {
            first: Conv2dConfig::new([1, 16], [3, 3]).init(device),
            norm: BatchNormConfig::new(16).init(device),
            second: Conv2dConfig::new([16, 32], [3, 3]).with_stride([2, 2]).init(device),
            head: LinearConfig::new(32 * 4 * 4, DIRECTIONS).init(device),
        }
    }

    /// Each layer gets its input in its own type, and the loss is computed in FP32.
    fn classify(&self, Batch { images, labels }: Batch) -> ClassificationOutput {
        let dtype = self.first.weight.dtype();
        let x = self.first.forward(images.cast(dtype));
        let x = relu(self.norm.forward(x.cast(self.norm.gamma.dtype()))).cast(dtype);
        let x = relu(self.second.forward(x)).flatten::<2>(1, 3);
        let logits = self.head.forward(x).cast(DType::F32);
        let criterion = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(criterion.forward(logits.clone(), labels.clone()), logits, labels)
    }
}

/// In place of Burn's `TrainStep`.
impl LossStep for Network {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> (Tensor<1>, ClassificationOutput) {
        let output = self.classify(batch);
        (output.loss.clone(), output)
    }
}

impl InferenceStep for Network {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        self.classify(batch)
    }
}

#[derive(Clone, Debug)]
struct Batch {
    images: Tensor<4>,
    labels: Tensor<1, Int>,
}

/// Draws the image of each index, under fresh noise.
struct Stripes;

impl Batcher<usize, Batch> for Stripes {
    fn batch(&self, indices: Vec<usize>, device: &Device) -> Batch {
        let pixels = indices.iter().flat_map(|&index| {
            let (sin, cos) = (PI * (index % DIRECTIONS) as f32 / DIRECTIONS as f32).sin_cos();
            let across = move |pixel| (pixel % SIDE) as f32 * cos + (pixel / SIDE) as f32 * sin;
            (0..SIDE * SIDE).map(move |pixel| (1.3 * across(pixel) + index as f32).sin())
        });
        let shape = [indices.len(), 1, SIDE, SIDE];
        let images = Tensor::from_data(TensorData::new(pixels.collect(), shape), device);
        let labels: Vec<i32> = indices.iter().map(|index| (index % DIRECTIONS) as i32).collect();
        Batch {
            images: images + Tensor::random(shape, Distribution::Normal(0.0, 0.5), device),
            labels: Tensor::from_data(labels.as_slice(), device),
        }
    }
}

/// Trains a new network up to `epoch`, from the checkpoint of the one before if there is one.
fn train(folder: &Path, epoch: usize, device: &Device) -> Result<Network, Box<dyn Error>> {
    let loader = |steps: usize| {
        let indices = InMemDataset::new((0..steps * BATCH).collect());
        DataLoaderBuilder::new(Stripes).batch_size(BATCH).shuffle(1).build(indices)
    };
    let mut training = SupervisedTraining::new(folder, loader(STEPS_PER_EPOCH), loader(4))
        .metrics((AccuracyMetric::new(), LossMetric::new()))
        .with_default_checkpointers()
        .num_epochs(epoch)
        .summary();
    if epoch > 1 {
        training = training.checkpoint(epoch - 1);
    }

    let schedule = CosineAnnealingLrSchedulerConfig::new(1e-2, 2 * STEPS_PER_EPOCH).init()?;
    let norm = Group::new(ParamGroup::from_predicate("norm"));
    let learner = LowbitConfig::new(AdamWConfig::new())
        .with_precision(Precision::Fp16)
        .with_group(norm.with_weight_decay(Some(0.0)))
        .learner(Network::new(device), schedule, training.interrupter())?;
    Ok(training.launch(learner).model.into_inner()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let (folder, device) = (tempfile::tempdir()?, Device::flex().autodiff());
    device.seed(1);
    train(folder.path(), 1, &device)?;
    let network = train(folder.path(), 2, &device)?;

    let output = network.classify(Stripes.batch((10_000..10_500).collect(), &device.inner()));
    let right = output.output.argmax(1).squeeze_dim::<1>(1).equal(output.targets).float().mean();
    let percent = 100.0 * right.into_scalar::<f32>();
    println!("{percent:.0}% of new images are classified rightly");
    if percent > 90.0 { Ok(()) } else { Err("the network has not learned".into()) }
}

//! 8-bit and 4-bit optimizers, mixed precision and lean layers for any Burn module.
//!
//! - [`optim`]: one optimizer for a whole module. With 8-bit AdamW in FP16, weights, gradients and
//!   state take 7 bytes a parameter in place of 16.
//! - [`nn`]: the layers of a transformer, over fused kernels, with INT8 products and LoRA.
//! - [`pass`]: runs a model backward a stage at a time, with activation checkpointing, and can
//!   update each stage at once.
//! - [`parallel`]: ZeRO, tensor and pipeline parallelism, and offload to the host or a file.
//! - [`monitor`]: measures what low precision costs, and says which setting to change.
//!
//! For Burn's stock `Learner`, implement `LossStep` and call `LowbitConfig::learner`. For a loop of
//! your own, call [`LowbitConfig::init`]:
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::tensor::{DType, Device, Tensor};
//! use burn_lowbit::{AdamWConfig, LowbitConfig, Precision};
//!
//! let device = Device::flex().autodiff();
//! let model = LinearConfig::new(64, 64).init(&device);
//! let (mut model, mut optimizer) = LowbitConfig::new(AdamWConfig::new())
//!     .with_precision(Precision::Fp16)
//!     .with_clip_norm(Some(1.0))
//!     .init(model)?;
//!
//! let input = Tensor::<2>::ones([8, 64], (&device, DType::F16));
//! let mut losses = Vec::new();
//! for _ in 0..20 {
//!     let mut gradients = optimizer.begin_step(1);
//!     let loss = model.forward(input.clone()).cast(DType::F32).square().mean();
//!     gradients.backward(&model, loss);
//!     let report;
//!     (model, report) = optimizer.step(1e-3, model, gradients)?;
//!     losses.push(report.loss);
//! }
//! assert!(losses[19] < losses[0] / 2.0);
//! # Ok::<(), burn_lowbit::Error>(())
//! ```
//!
//! # Features
//! - `train`, on by default: the adapter for the `Learner`.
//! - `cuda`, `rocm`, `metal`, `vulkan`, `cube-cpu`: the kernels for CubeCL's runtimes. Flex needs no
//!   feature.

mod error;
pub mod monitor;
pub mod nn;
pub mod optim;
pub mod parallel;
pub mod parameters;
pub mod pass;

pub use error::{Error, Failed};
pub use lowbit_kernels::{
    DynamicMap, Int8Matrix, NF4_LEVELS, Nf4Matrix, Quantized, dequantize, int8_matmul, quantize,
    slow_int8,
};
#[doc(no_inline)]
pub use monitor::{MonitorConfig, Symptom, Warning};
#[doc(no_inline)]
pub use nn::{
    FrozenLinear, FrozenWeight, Int8, Int8Config, Int8Linear, Lora, LoraConfig, OUTLIER_THRESHOLD,
    StableEmbedding, StableEmbeddingConfig,
};
#[doc(no_inline)]
pub use optim::{
    AdEMAMixConfig, AdaGradConfig, AdamConfig, AdamWConfig, Group, LionConfig, LossScalerConfig,
    Lowbit, LowbitConfig, MuonConfig, Precision, RmsPropConfig, SecondMoment, SgdConfig,
    StateFormat, StepOutcome, StepReport, WeightFormat,
};
#[cfg(feature = "train")]
#[doc(no_inline)]
pub use optim::{LossStep, LowbitModel};
#[doc(no_inline)]
pub use parallel::{Collective, Parallel, Pending, Ranks, Sharding, Split};

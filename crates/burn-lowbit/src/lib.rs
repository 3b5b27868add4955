//! 8-bit and 4-bit optimizers and mixed precision for any Burn module.
//!
//! A [`LowbitConfig`] joins an update rule ([`AdamWConfig`], [`LionConfig`] and others), a
//! [`StateFormat`], a [`Precision`] and a [`WeightFormat`]. With 8-bit AdamW in FP16, weights,
//! gradients and state take 7 bytes a parameter in place of 16. Loss scaling, skipped steps,
//! gradient accumulation and clipping by global norm come with it. A [`MonitorConfig`] measures what
//! the low precision costs, and says which setting to change.
//!
//! [`Int8Config`] makes linear layers that train with INT8 products, and a [`FrozenLinear`] keeps its
//! weight in 8 bits, for inference or under a [`Lora`].
//!
//! [`LowbitConfig::init_parallel`] averages gradients over processes, and can divide the state among
//! them.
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

mod config;
mod embedding;
mod error;
mod int8;
#[cfg(feature = "train")]
mod learner;
mod monitor;
mod optimizer;
mod parallel;
mod parameters;
mod rules;
mod scaler;

pub use config::{Group, LowbitConfig, Precision};
pub use embedding::{StableEmbedding, StableEmbeddingConfig};
pub use error::{Error, Failed};
pub use int8::{
    FrozenLinear, FrozenWeight, Int8, Int8Config, Int8Linear, Lora, LoraConfig, OUTLIER_THRESHOLD,
};
#[cfg(feature = "train")]
pub use learner::{LossStep, LowbitModel};
pub use lowbit_kernels::{
    Alone, BLOCK_SIZE, Collective, DynamicMap, Int8Matrix, Layout, Pending, Quantized, Ranks,
    StateFormat, StateTensor, WeightFormat, dequantize, int8_matmul, quantize, slow_int8,
    slow_products,
};
pub use monitor::{MonitorConfig, MonitorState, Reading, Remedy, Symptom, TensorReading, Warning};
pub use optimizer::{
    Copies, Footprint, GradientSums, Header, Lowbit, SavedParameter, StepOutcome, StepReport,
    WholeState,
};
pub use parallel::{Parallel, Sharding, Split};
pub use parameters::{ParameterMapper, ParameterVisitor, map_parameters, visit_parameters};
pub use rules::{
    AdEMAMixConfig, AdaGradConfig, AdamConfig, AdamWConfig, LionConfig, RmsPropConfig, RuleConfig,
    SgdConfig,
};
pub use scaler::{LossScaler, LossScalerConfig, LossScalerState};

//! 8-bit Adam and mixed precision for any Burn module.
//!
//! [`AdamConfig::init`] gives an ordinary Burn optimizer whose state takes two bytes a parameter
//! in place of eight. [`MixedPrecision`] goes further: FP16 or BF16 compute over FP32 master
//! weights, with loss scaling, skipped steps, gradient accumulation and clipping by global norm.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::tensor::{DType, Device, Tensor};
//! use burn_lowbit::{AdamConfig, MixedPrecisionConfig, Precision};
//!
//! let device = Device::flex().autodiff();
//! let model = LinearConfig::new(64, 64).init(&device);
//! let (mut model, mut trainer) = MixedPrecisionConfig::new(Precision::Fp16, AdamConfig::new())
//!     .with_clip_norm(Some(1.0))
//!     .init(model)?;
//!
//! let input = Tensor::<2>::ones([8, 64], (&device, DType::F16));
//! let mut losses = Vec::new();
//! for _ in 0..20 {
//!     let mut gradients = trainer.begin_step(1);
//!     let loss = model.forward(input.clone()).cast(DType::F32).square().mean();
//!     gradients.backward(&model, loss);
//!     let report;
//!     (model, report) = trainer.step(1e-3, model, gradients)?;
//!     losses.push(report.loss);
//! }
//! assert!(losses[19] < losses[0] / 2.0);
//! # Ok::<(), burn_lowbit::Error>(())
//! ```

mod adam;
mod error;
mod mixed;
mod parameters;
mod scaler;

pub use adam::{Adam, AdamConfig, AdamState, StateFormat, StateTensor};
pub use error::Error;
pub use lowbit_kernels::{BLOCK_SIZE, DynamicMap, Quantized, dequantize, quantize};
pub use mixed::{
    Counters, GradientSums, MixedPrecision, MixedPrecisionConfig, Precision, StepOutcome,
    StepReport,
};
pub use parameters::{ParameterMapper, ParameterVisitor, map_parameters, visit_parameters};
pub use scaler::{LossScaler, LossScalerConfig, LossScalerState};

//! Precision monitoring: readings at an interval, and one warning for each thing that goes wrong.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::tensor::{DType, Device, Tensor};
//! use burn_lowbit::*;
//!
//! let device = Device::flex().autodiff();
//! let (model, mut optimizer) = LowbitConfig::new(AdamWConfig::new())
//!     .with_precision(Precision::Fp16)
//!     .with_loss_scale(Some(LossScalerConfig::fixed(1.0)))
//!     .with_monitor(Some(MonitorConfig::new()))
//!     .init(LinearConfig::new(64, 64).init(&device))?;
//!
//! let output = model.forward(Tensor::<2>::ones([8, 64], (&device, DType::F16)));
//! let mut gradients = optimizer.begin_step(1);
//! gradients.backward(&model, output.cast(DType::F32).mean() * 1e-6);
//! let (_, report) = optimizer.step(1e-3, model, gradients)?;
//!
//! assert_eq!(report.reading.unwrap().tensors[0].underflow, Some(1.0));
//! assert_eq!(report.warnings[0].symptom, Symptom::Underflow);
//! println!("{}", report.warnings[0]);
//! # Ok::<(), Error>(())
//! ```

mod advice;
mod reading;
mod warning;

pub use advice::MonitorState;
pub(crate) use advice::Scaling;
pub use lowbit_spec::MonitorConfig;
pub(crate) use reading::Observed;
pub use reading::{Reading, TensorReading};
pub use warning::{Remedy, Symptom, Warning};

//! Update rules, storage formats and their settings. Each is declared here once, for the kernels,
//! for burn-lowbit and for any program that reads them from a config file. Burn is optional.

mod activation;
mod formats;
mod monitor;
pub mod portable;
pub mod rules;
mod scaler;
mod settings;
mod split;

pub use activation::Activation;
pub use formats::{BLOCK_SIZES, SecondMoment, StateFormat, WeightFormat};
pub use monitor::MonitorConfig;
pub use scaler::{LossScaler, LossScalerConfig, LossScalerState};
pub use settings::{Bounds, InvalidSetting, Setting};
pub use split::Split;

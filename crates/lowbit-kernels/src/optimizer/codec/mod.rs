//! How one value is stored. The host and the CubeCL kernel compile these same functions.
//!
//! They are free of branches and table look-ups, so that the host's loops over them vectorise.

pub mod stochastic;
pub mod weight;

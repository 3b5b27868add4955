//! The log-span formats, in 8 and 4 bits. docs/formats.md gives the layout and the reasons.

pub mod codec;
#[cfg(feature = "cubecl")]
pub mod cube;
mod host;

pub use host::{advance, decode};

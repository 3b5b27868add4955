//! Tests of the public APIs. Most bodies run once on each backend that is built in.

#[macro_use]
mod support;

mod bitsandbytes;
mod blockwise;
mod kernels;
mod mixed_precision;
mod model;
mod optimizer;
mod transformers;

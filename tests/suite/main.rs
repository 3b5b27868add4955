//! Tests of the public APIs. Most bodies run once on each backend that is built in.

#[macro_use]
mod support;

mod attention;
mod bitsandbytes;
mod blockwise;
mod coded;
mod decoding;
mod families;
mod host;
mod huge;
mod in_backward;
mod int8;
mod kernels;
mod layers;
mod lean;
mod learner;
mod mixed_precision;
mod model;
mod modules;
mod monitor;
mod muon;
mod optimizer;
mod packing;
mod parallel;
mod pass;
mod preferences;
mod reference;
mod rules;
mod saving;
mod statistics;
mod stored;
mod transformers;

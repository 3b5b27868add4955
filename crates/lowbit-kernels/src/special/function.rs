//! The special functions, and CubeCL's own form of each.

use std::f32::consts::{LN_2, LOG2_E};

use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    Exp2,
    Log2,
    Reciprocal,
    Root,
}

#[cube]
pub fn portable(x: f32, #[comptime] function: Function) -> f32 {
    match function {
        Function::Exp2 => f32::exp(x * LN_2),
        Function::Log2 => f32::ln(x) * LOG2_E,
        Function::Reciprocal => 1.0f32 / x,
        Function::Root => f32::sqrt(x),
    }
}

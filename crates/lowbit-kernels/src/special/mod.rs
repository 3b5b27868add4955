//! Functions for which NVIDIA's cards have one instruction, good to 2 ulp. CubeCL compiles the
//! correctly rounded forms, which take eight or more. Other devices get CubeCL's.

#[cfg(feature = "cuda")]
mod nvptx;

use std::f32::consts::{LN_2, LOG2_E};

use cubecl::ir::Scope;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Function {
    Exp2,
    Reciprocal,
    Root,
}

/// 2ˣ. A subnormal result may be 0.
#[cube]
pub fn exp2(x: f32) -> f32 {
    intrinsic!(|scope| emit(scope, x, Function::Exp2))
}

/// eˣ, with a further relative error of |x| · 2⁻²⁴.
#[cube]
pub fn exp(x: f32) -> f32 {
    exp2(x * LOG2_E)
}

/// 1 / x, where neither is subnormal.
#[cube]
pub fn reciprocal(x: f32) -> f32 {
    intrinsic!(|scope| emit(scope, x, Function::Reciprocal))
}

/// √x, subnormals included.
#[cube]
pub fn square_root(x: f32) -> f32 {
    intrinsic!(|scope| emit(scope, x, Function::Root))
}

fn emit(scope: &Scope, x: NativeExpand<f32>, function: Function) -> NativeExpand<f32> {
    #[cfg(feature = "cuda")]
    if nvptx::is_target(scope) {
        return nvptx::emit(scope, x, function);
    }
    portable::expand(scope, x, function)
}

#[cube]
fn portable(x: f32, #[comptime] function: Function) -> f32 {
    match function {
        Function::Exp2 => f32::exp(x * LN_2),
        Function::Reciprocal => 1.0f32 / x,
        Function::Root => f32::sqrt(x),
    }
}

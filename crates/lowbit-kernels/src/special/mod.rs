//! Functions for which NVIDIA's cards have one instruction, good to 2 ulp. CubeCL compiles the
//! correctly rounded forms, which take eight or more. Other devices get CubeCL's.
//!
//! No kernel may call CubeCL's `exp`, `ln` or their like: on CUDA those need the toolkit's libdevice,
//! which a machine with only a driver lacks.

#[cfg(feature = "cuda")]
mod assembly;
mod function;
#[cfg(feature = "cuda")]
mod nvptx;

use std::f32::consts::{LN_2, LOG2_E};

use cubecl::ir::Scope;
use cubecl::ir::prelude::{TypeHandle, Value};
use cubecl::prelude::*;

use function::{Function, portable};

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

/// The binary logarithm of a normal number. Near 1, its error of 2⁻²² is absolute.
#[cube]
pub fn log2(x: f32) -> f32 {
    intrinsic!(|scope| emit(scope, x, Function::Log2))
}

#[cube]
pub fn ln(x: f32) -> f32 {
    log2(x) * LN_2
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

/// Whether kernels for `client` may hold Hopper's own instructions, through [`assemble`].
pub fn is_hopper(client: &Client) -> bool {
    #[cfg(feature = "cuda")]
    if nvptx::is_compiler() {
        return client.properties().identity.fingerprint == "ptx_sm90";
    }
    let _ = client;
    false
}

/// Inline PTX, whose operands `$0`, `$1` and so on are the outputs and then the inputs, each with
/// LLVM's letter for its class of registers. The outputs start with the values `before`, if any.
pub fn assemble(
    scope: &Scope,
    text: &str,
    outputs: &[(&str, TypeHandle)],
    inputs: &[(&str, Value)],
    before: &[Value],
) -> Vec<Value> {
    let constraints = (outputs.iter().map(|(class, _)| format!("={class}")))
        .chain(inputs.iter().map(|(class, _)| class.to_string()))
        .chain((0..before.len()).map(|output| output.to_string()))
        .chain(["~{memory}".to_owned()]);
    let constraints = constraints.collect::<Vec<_>>().join(",");
    let results: Vec<_> = outputs.iter().map(|&(_, kind)| kind).collect();
    let operands: Vec<_> =
        inputs.iter().map(|&(_, value)| value).chain(before.iter().copied()).collect();
    #[cfg(feature = "cuda")]
    return assembly::emit(scope, text.to_owned(), constraints, results, operands);
    #[cfg(not(feature = "cuda"))]
    {
        let _ = (scope, constraints, results, operands);
        unreachable!("only CUDA has `{text}`")
    }
}

fn emit(scope: &Scope, x: NativeExpand<f32>, function: Function) -> NativeExpand<f32> {
    #[cfg(feature = "cuda")]
    if nvptx::is_target(scope) {
        return nvptx::emit(scope, x, function);
    }
    portable::expand(scope, x, function)
}

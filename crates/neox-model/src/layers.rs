//! The layers that hold parameters, over the fused kernels.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use neox_config::Init;

use crate::init::Initializer;

/// A matrix with one row per token or position.
#[derive(Module, Debug)]
pub(crate) struct Table {
    pub weight: Param<Tensor<2>>,
}

impl Table {
    pub fn new(rows: usize, hidden: usize, init: Init, initializer: &mut Initializer) -> Self {
        Self { weight: initializer.matrix(init, rows, hidden) }
    }
}

#[derive(Module, Debug)]
pub(crate) struct Linear {
    /// `[outputs, inputs]`.
    weight: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
}

impl Linear {
    pub fn new(inputs: usize, outputs: usize, init: Init, initializer: &mut Initializer) -> Self {
        Self {
            weight: initializer.matrix(init, outputs, inputs),
            bias: initializer.constant(0.0, outputs),
        }
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        lowbit_kernels::linear(x, self.weight.val(), self.bias.val())
    }
}

#[derive(Module, Debug)]
pub(crate) struct LayerNorm {
    weight: Param<Tensor<1>>,
    bias: Param<Tensor<1>>,
    epsilon: f32,
}

impl LayerNorm {
    pub fn new(width: usize, epsilon: f64, initializer: &Initializer) -> Self {
        Self {
            weight: initializer.constant(1.0, width),
            bias: initializer.constant(0.0, width),
            epsilon: epsilon as f32,
        }
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        lowbit_kernels::layer_norm(x, self.weight.val(), self.bias.val(), self.epsilon)
    }
}

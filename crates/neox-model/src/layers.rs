//! The layers that hold parameters, over the fused kernels.

use burn::module::{Module, Param};
use burn::tensor::{Int, Tensor};
use neox_config::Init;

use crate::init::Initializer;

/// PyTorch's default, which bitsandbytes leaves in place whatever `layernorm_epsilon` is.
const STABLE_EPSILON: f64 = 1e-5;

/// A matrix with one row per token or position.
#[derive(Module, Debug)]
pub(crate) struct Table {
    pub weight: Param<Tensor<2>>,
    /// What makes it bitsandbytes' StableEmbedding, beside 32-bit optimizer state.
    norm: Option<LayerNorm>,
}

impl Table {
    pub fn new(rows: usize, hidden: usize, init: Init, initializer: &mut Initializer) -> Self {
        Self { weight: initializer.matrix(init, rows, hidden), norm: None }
    }

    /// Normalises each row that is looked up, if `stable`.
    pub fn stabilized(self, stable: bool, initializer: &Initializer) -> Self {
        let [_, hidden] = self.weight.dims();
        Self { norm: stable.then(|| LayerNorm::new(hidden, STABLE_EPSILON, initializer)), ..self }
    }

    pub fn look_up(&self, ids: Tensor<1, Int>) -> Tensor<2> {
        let rows = lowbit_kernels::embedding(self.weight.val(), ids);
        match &self.norm {
            Some(norm) => norm.forward(rows),
            None => rows,
        }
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

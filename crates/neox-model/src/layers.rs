//! The tables and the norms, over the fused kernels.

use burn::module::{Module, Param};
use burn::tensor::{DType, Int, Tensor};
use lowbit_kernels::{Standard, embedding, normalize};
use neox_config::Init;

use crate::init::Initializer;
use crate::parts::Parts;

/// PyTorch's default, which bitsandbytes leaves in place whatever `layernorm_epsilon` is.
const STABLE_EPSILON: f64 = 1e-5;

/// A matrix with one row per token or position.
#[derive(Module, Debug)]
pub(crate) struct Table {
    pub weight: Param<Tensor<2>>,
    /// What makes it bitsandbytes' StableEmbedding, beside 32-bit optimizer state.
    norm: Option<Norm>,
}

impl Table {
    pub fn new(rows: usize, hidden: usize, init: Init, initializer: &mut Initializer) -> Self {
        Self { weight: initializer.matrix(init, rows, hidden), norm: None }
    }

    /// Normalises each row that is looked up, if `stable`.
    pub fn stabilized(self, stable: bool, initializer: &Initializer) -> Self {
        let (kind, hidden) = (neox_config::Norm::Layer { bias: true }, self.weight.lazy_shape()[1]);
        Self { norm: stable.then(|| Norm::new(kind, hidden, STABLE_EPSILON, initializer)), ..self }
    }

    pub fn look_up(&self, ids: Tensor<1, Int>, parts: &Parts) -> Tensor<2> {
        let rows = parts.look_up(self.weight.val(), ids);
        match &self.norm {
            Some(norm) => norm.forward(rows),
            None => rows,
        }
    }
}

#[derive(Module, Debug)]
pub(crate) struct Norm {
    /// A gain for each column, or one for all.
    weight: Option<Param<Tensor<1>>>,
    bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    formula: lowbit_kernels::Norm,
}

impl Norm {
    pub fn new(
        kind: neox_config::Norm,
        width: usize,
        epsilon: f64,
        initializer: &Initializer,
    ) -> Self {
        let [gains, biases] = Self::lengths(kind, width);
        let standard = match kind {
            neox_config::Norm::Layer { .. } | neox_config::Norm::NonParametric => {
                Standard::Variance
            }
            neox_config::Norm::Rms => Standard::MeanSquare,
            neox_config::Norm::Scale => Standard::Length,
        };
        Self {
            weight: (gains > 0).then(|| initializer.constant(1.0, gains)),
            bias: (biases > 0).then(|| initializer.constant(0.0, biases)),
            formula: lowbit_kernels::Norm { standard, epsilon: epsilon as f32, groups: 1 },
        }
    }

    /// How many gains and biases a norm has.
    pub fn lengths(kind: neox_config::Norm, width: usize) -> [usize; 2] {
        match kind {
            neox_config::Norm::Layer { bias: true } => [width, width],
            neox_config::Norm::Layer { bias: false } | neox_config::Norm::Rms => [width, 0],
            neox_config::Norm::Scale => [1, 0],
            neox_config::Norm::NonParametric => [0, 0],
        }
    }

    /// As GPT-NeoX's norms treat `[heads, head size]`: a layer norm takes all of it together, and
    /// the others each head on its own.
    pub fn over_heads(mut self, heads: usize) -> Self {
        if self.formula.standard != Standard::Variance {
            self.formula.groups = heads;
        }
        self
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let width = x.dims()[1];
        let gain = match self.weight.as_ref().map(Param::val) {
            Some(gain) if gain.dims() == [width] => gain,
            // As a table of one row, whose gradient is summed in FP32.
            Some(gain) => {
                let zeros = Tensor::zeros([width], (&x.device().inner(), DType::I32));
                embedding(gain.reshape([1, 1]), zeros).reshape([width])
            }
            None => Tensor::ones([width], (&x.device().inner(), x.dtype())),
        };
        normalize(x, gain, self.bias.as_ref().map(Param::val), self.formula)
    }
}

//! Hu et al.'s low-rank adapters. Burn's own builds the dense weight on every use.

use burn::config::Config;
use burn::module::{Module, Param};
use burn::nn::Initializer;
use burn::tensor::{DType, Device, Tensor};
use lowbit_kernels::{add, convert, linear, matmul_accumulate};
use lowbit_spec::Bounds;

use crate::Error;

/// The size and strength of a [`Lora`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The width between its two matrices.
    pub rank: usize,
    /// Its output is multiplied by `alpha / rank`. The default is twice the rank.
    pub alpha: Option<f64>,
}

impl LoraConfig {
    /// An adapter that starts as peft's does: `a` uniform within 1/√`d_input`, and `b` zero.
    ///
    /// # Errors
    /// If the rank or `alpha` is not positive.
    pub fn init(&self, d_input: usize, d_output: usize, device: &Device) -> Result<Lora, Error> {
        let alpha = self.alpha.unwrap_or(2.0 * self.rank as f64);
        Bounds::Count.check("rank", self.rank as f64)?;
        Bounds::Positive.check("alpha", alpha)?;
        let bound = (d_input as f64).sqrt().recip();
        Ok(Lora::new(
            Initializer::Uniform { min: -bound, max: bound }.init([self.rank, d_input], device),
            Initializer::Zeros.init([d_output, self.rank], device),
            alpha,
        ))
    }
}

/// A trained change to a frozen weight, `b · a · alpha / rank`, in peft's layout.
#[derive(Module, Debug)]
pub struct Lora {
    /// `[rank, d_input]`.
    pub a: Param<Tensor<2>>,
    /// `[d_output, rank]`.
    pub b: Param<Tensor<2>>,
    scaling: f64,
}

impl Lora {
    /// From its two matrices.
    pub fn new(a: Param<Tensor<2>>, b: Param<Tensor<2>>, alpha: f64) -> Self {
        Self { scaling: alpha / a.lazy_shape()[0] as f64, a, b }
    }

    /// `base(x)` plus the adapter's share, for `x` of `[rows, d_input]`.
    pub fn forward(&self, x: Tensor<2>, base: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Tensor<2> {
        let narrow = linear(x.clone(), self.a.val(), None) * self.scaling;
        add(base(x), linear(narrow, self.b.val(), None))
    }

    /// A `[d_output, d_input]` weight with the change added, in FP32. Not differentiable.
    pub fn merged_into(&self, weight: Tensor<2>) -> Tensor<2> {
        let [weight, a, b] = [weight, self.a.val(), self.b.val()].map(|x| convert(x, DType::F32));
        matmul_accumulate(weight, b * self.scaling, a)
    }
}

//! Hu et al.'s low-rank adapters. Burn's own builds the dense weight on every use.

use std::sync::Arc;

use burn::config::Config;
use burn::module::{Module, Param};
use burn::nn::Initializer;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use lowbit_kernels::{Addends, convert, linear, linear_fork, linear_map, matmul_accumulate};
use lowbit_spec::Bounds;

use crate::Error;
use crate::parallel::TensorGroup;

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
        self.factors().forward(x, base)
    }

    /// A `[d_output, d_input]` weight with the change added, in FP32. Not differentiable.
    pub fn merged_into(&self, weight: Tensor<2>) -> Tensor<2> {
        self.factors().merged_into(weight)
    }

    pub(super) fn factors(&self) -> Factors {
        Factors { a: self.a.val(), b: self.b.val(), scaling: self.scaling }
    }
}

/// Adapters over parts of one weight, such as the queries and the values of a fused layer. Each has
/// both matrices to itself, yet all take one pass over the input and one over the output.
#[derive(Module, Debug)]
pub struct SplitLora {
    parts: Vec<Lora>,
    #[module(skip)]
    blocks: Arc<Blocks>,
}

/// How the adapters' `b`s are spread over a block matrix, `[d_output · parts, rank]`.
#[derive(Debug)]
struct Blocks {
    /// For each of its rows, the place among the `b`s' rows, or the place after them for zeros.
    sources: Tensor<1, Int>,
    /// For each row of the `b`s, its place in the block matrix.
    places: Tensor<1, Int>,
}

impl SplitLora {
    /// From adapters of one rank and strength, each with the outputs that the rows of its `b` go to.
    ///
    /// # Panics
    /// If there is no adapter, they differ in more than their outputs, or an output is out of range.
    pub fn new(parts: Vec<(Lora, Vec<usize>)>, d_output: usize) -> Self {
        let (first, count) = (&parts[0].0, parts.len());
        let mut places = Vec::new();
        for (part, (lora, outputs)) in parts.iter().enumerate() {
            let is_alike =
                lora.scaling == first.scaling && lora.a.lazy_shape() == first.a.lazy_shape();
            assert!(
                is_alike && lora.b.lazy_shape()[0] == outputs.len(),
                "adapter {part} does not fit"
            );
            places.extend(outputs.iter().map(|output| output * count + part));
        }
        let mut sources = vec![places.len(); d_output * count];
        places.iter().enumerate().for_each(|(source, &place)| sources[place] = source);
        let device = first.a.lazy_device().inner();
        let [sources, places] = [sources, places].map(|indices| {
            let data =
                TensorData::new(indices.iter().map(|&it| it as i32).collect(), [indices.len()]);
            Tensor::from_data(data, (&device, DType::I32))
        });
        Self {
            parts: parts.into_iter().map(|(lora, _)| lora).collect(),
            blocks: Arc::new(Blocks { sources, places }),
        }
    }

    /// As [`Lora::forward`].
    pub fn forward(&self, x: Tensor<2>, base: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Tensor<2> {
        self.factors().forward(x, base)
    }

    /// As [`Lora::merged_into`].
    pub fn merged_into(&self, weight: Tensor<2>) -> Tensor<2> {
        self.factors().merged_into(weight)
    }

    pub(super) fn factors(&self) -> Factors {
        let stacked = |pick: fn(&Lora) -> &Param<Tensor<2>>| {
            Tensor::cat(self.parts.iter().map(|it| pick(it).val()).collect(), 0)
        };
        let (a, b, places) = (stacked(|it| &it.a), stacked(|it| &it.b), self.blocks.places.clone());
        let spread = |b: Tensor<2>| {
            let zeros = Tensor::zeros([1, b.dims()[1]], (&b.device(), b.dtype()));
            Tensor::cat(vec![b, zeros], 0).select(0, self.blocks.sources.clone())
        };
        let b = linear_map(b, spread, |grad| grad.select(0, places));
        let shape = [b.dims()[0] / self.parts.len(), a.dims()[0]];
        Factors { a, b: b.reshape(shape), scaling: self.parts[0].scaling }
    }
}

/// A change to a weight: `b · a · scaling`.
pub(super) struct Factors {
    a: Tensor<2>,
    b: Tensor<2>,
    scaling: f64,
}

impl Factors {
    /// For a layer whose outputs or inputs ranks divide. All have the matrix at its other end, and each finds
    /// a term of that one's gradient.
    pub fn among(self, [outputs, inputs]: &[TensorGroup; 2]) -> Self {
        Self { a: outputs.enter(self.a), b: inputs.enter(self.b), ..self }
    }

    pub fn forward(self, x: Tensor<2>, base: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Tensor<2> {
        let (narrow, x) = linear_fork(x, self.a);
        linear(narrow * self.scaling, self.b, Addends::matrix(Some(base(x))))
    }

    fn merged_into(self, weight: Tensor<2>) -> Tensor<2> {
        let [weight, a, b] = [weight, self.a, self.b].map(|x| convert(x, DType::F32));
        matmul_accumulate(weight, b * self.scaling, a)
    }
}

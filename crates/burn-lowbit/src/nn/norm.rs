//! Layer norm and its kin.

use burn::config::Config;
use burn::module::{Module, Param};
use burn::nn::Initializer;
use burn::tensor::{DType, Device, Tensor};
use lowbit_kernels::{Standard, embedding, normalize, normalize_fork};

use super::rows::{as_rows, over_rows, reshaped};
use crate::parallel::TensorGroup;

/// The shape of a [`Norm`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct NormConfig {
    /// The width of a row.
    pub d_model: usize,
    /// Whether it is RMSNorm, which has no bias, and not layer norm.
    #[config(default = false)]
    pub rms: bool,
    /// Keeps it from dividing by zero.
    #[config(default = 1e-5)]
    pub epsilon: f64,
}

impl NormConfig {
    /// A freshly initialised layer.
    pub fn init(&self, device: &Device) -> Norm {
        let standard = if self.rms { Standard::MeanSquare } else { Standard::Variance };
        let bias = (!self.rms).then(|| Initializer::Zeros.init([self.d_model], device));
        Norm::new(
            standard,
            self.epsilon,
            Some(Initializer::Ones.init([self.d_model], device)),
            bias,
        )
    }
}

/// Brings each row to a standard size, with FP32 statistics, and then applies a gain and a bias. The
/// backward pass keeps only the input and two numbers a row.
#[derive(Module, Debug)]
pub struct Norm {
    weight: Option<Param<Tensor<1>>>,
    bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    formula: lowbit_kernels::Norm,
    counts_from_one: bool,
    /// The ranks that each give a term of its input.
    #[module(skip)]
    sources: TensorGroup,
    /// Those that each give it other rows.
    #[module(skip)]
    users: TensorGroup,
    /// Those that each give it other columns of the same rows.
    #[module(skip)]
    columns: TensorGroup,
    /// Those that each take its output.
    #[module(skip)]
    group: TensorGroup,
}

impl Norm {
    /// From its parameters. `weight` has a gain for each column, or one for all.
    pub fn new(
        standard: Standard,
        epsilon: f64,
        weight: Option<Param<Tensor<1>>>,
        bias: Option<Param<Tensor<1>>>,
    ) -> Self {
        let formula = lowbit_kernels::Norm { standard, epsilon: epsilon as f32, groups: 1 };
        let (sources, users, columns, group) = Default::default();
        Self { weight, bias, formula, counts_from_one: false, sources, users, columns, group }
    }

    /// Multiplies by 1 plus the gain, as Gemma does. That sum is FP32: BF16 would round it to 1/128.
    ///
    /// # Panics
    /// If it has a bias.
    #[must_use]
    pub fn counting_from_one(self) -> Self {
        assert!(self.bias.is_none(), "only a norm without a bias counts its gain from 1");
        Self { counts_from_one: true, ..self }
    }

    /// For a norm whose input comes from a layer that `group` has in shards. It sums their terms first.
    #[must_use]
    pub fn following(self, group: &TensorGroup) -> Self {
        Self { sources: group.clone(), ..self }
    }

    /// For a norm inside a branch that `group` has in shards, where each rank gives it other rows.
    /// Going backward, it sums their gradients of its parameters.
    #[must_use]
    pub fn within(self, group: &TensorGroup) -> Self {
        Self { users: group.clone(), ..self }
    }

    /// For a norm inside such a branch, where each rank has an equal run of its columns and of its
    /// parameters. [`forward`](Self::forward) then takes the statistics of whole rows.
    #[must_use]
    pub fn across(self, group: &TensorGroup) -> Self {
        Self { columns: group.clone(), ..self }
    }

    /// Gives each of a row's `heads` statistics of its own.
    #[must_use]
    pub fn by_head(mut self, heads: usize) -> Self {
        self.formula.groups = heads;
        self
    }

    /// For a norm whose output goes to layers that `group` has in shards. Going backward, it sums
    /// their gradients.
    #[must_use]
    pub fn feeding(self, group: &TensorGroup) -> Self {
        Self { group: group.clone(), ..self }
    }

    /// Maps `[.., d_model]` to the same shape.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        over_rows(input, |x| {
            let ((gain, bias), x) = (self.parameters(&x), self.sources.leave(x));
            let whole = |own: Tensor<1>| self.columns.spread_columns(own.unsqueeze()).reshape([-1]);
            let normalized = match self.columns.size() {
                1 => normalize(x, gain, bias, self.formula),
                _ => {
                    let x = self.columns.spread_columns(x);
                    self.columns.own_columns(normalize(
                        x,
                        whole(gain),
                        bias.map(whole),
                        self.formula,
                    ))
                }
            };
            self.group.enter(normalized)
        })
    }

    /// Starts a residual branch: returns [`forward`](Self::forward) of `stream`, and the stream to add the
    /// branch [onto](super::Linear::forward_onto). The norm's kernel then sums the stream's two gradients,
    /// which saves a pass. The first result must have a part in any loss that the second has.
    pub fn branch<const D: usize>(&self, stream: Tensor<D>) -> (Tensor<D>, Tensor<D>) {
        let (dims, x) = (stream.dims(), self.sources.leave(as_rows(stream)));
        let (gain, bias) = self.parameters(&x);
        let (normalized, stream) = normalize_fork(x, gain, bias, self.formula);
        (reshaped(self.group.enter(normalized), dims), reshaped(stream, dims))
    }

    /// The gain and the bias for the rows of `x`.
    fn parameters(&self, x: &Tensor<2>) -> (Tensor<1>, Option<Tensor<1>>) {
        let width = x.dims()[1];
        let [gain, bias] =
            [&self.weight, &self.bias].map(|it| Some(self.users.enter(it.as_ref()?.val())));
        let gain = match gain {
            Some(gain) if gain.dims() == [width] => gain,
            // As a table of one row, whose gradient is summed in FP32.
            Some(gain) => {
                let zeros = Tensor::zeros([width], (&x.device().inner(), DType::I32));
                embedding(gain.reshape([1, 1]), zeros).reshape([width])
            }
            None => Tensor::ones([width], (&x.device().inner(), x.dtype())),
        };
        (if self.counts_from_one { gain.cast(DType::F32) + 1.0 } else { gain }, bias)
    }
}

//! bitsandbytes' embedding layer for training with quantised state.

use burn::config::Config;
use burn::module::{Module, Param};
use burn::nn::Initializer;
use burn::tensor::{Device, Int, Tensor};
use lowbit_kernels::{Norm, embedding, normalize};

/// How Burn names the struct that a [`StableEmbedding`]'s parameters are fields of.
pub(crate) const CONTAINER: &str = "Struct:StableEmbedding";

/// The shape of a [`StableEmbedding`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct StableEmbeddingConfig {
    /// The number of rows.
    pub n_embedding: usize,
    /// The length of each.
    pub d_model: usize,
    /// Added to a row's variance before it is normalised.
    #[config(default = 1e-5)]
    pub epsilon: f64,
}

/// A Xavier-uniform table followed by a layer norm, from Dettmers et al., "8-bit Optimizers via
/// Block-wise Quantization". Its optimizer state is 32-bit, unless a [`Group`](crate::Group) says
/// otherwise.
///
/// ```
/// use burn::tensor::{Device, Int, Tensor};
/// use burn_lowbit::StableEmbeddingConfig;
///
/// let device = Device::flex();
/// let layer = StableEmbeddingConfig::new(1000, 64).init(&device);
/// let ids = Tensor::<2, Int>::from_data([[1, 2, 999]], &device);
/// assert_eq!(layer.forward(ids).dims(), [1, 3, 64]);
/// ```
#[derive(Module, Debug)]
pub struct StableEmbedding {
    /// The table, `[n_embedding, d_model]`.
    pub weight: Param<Tensor<2>>,
    /// The norm's gain.
    pub gamma: Param<Tensor<1>>,
    /// The norm's bias.
    pub beta: Param<Tensor<1>>,
    epsilon: f64,
}

impl StableEmbeddingConfig {
    /// A freshly initialised layer.
    pub fn init(&self, device: &Device) -> StableEmbedding {
        let Self { n_embedding: rows, d_model: width, epsilon } = *self;
        let xavier = Initializer::XavierUniform { gain: 1.0 };
        StableEmbedding {
            weight: xavier.init_with([rows, width], Some(width), Some(rows), device),
            gamma: Initializer::Ones.init([width], device),
            beta: Initializer::Zeros.init([width], device),
            epsilon,
        }
    }
}

impl StableEmbedding {
    /// Maps ids of shape `[batch, positions]` to `[batch, positions, d_model]`. In any precision,
    /// the norm's statistics and the sums of the table's gradient are FP32.
    ///
    /// # Panics
    /// As Burn's `Embedding` does, if an id is not a row of the table.
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let ([batch, positions], [_, width]) = (ids.dims(), self.weight.dims());
        let rows = embedding(self.weight.val(), ids.reshape([batch * positions]));
        normalize(rows, self.gamma.val(), Some(self.beta.val()), Norm::layer(self.epsilon as f32))
            .reshape([batch, positions, width])
    }
}

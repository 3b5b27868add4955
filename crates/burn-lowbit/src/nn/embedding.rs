//! A table with a row for each token or position.

use burn::config::Config;
use burn::module::Module;
use burn::nn::Initializer;
use burn::tensor::{Device, Int, Tensor};

use super::{Norm, Weight};
use crate::parallel::TensorGroup;

/// The shape of an [`Embedding`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct EmbeddingConfig {
    /// The number of rows.
    pub n_embedding: usize,
    /// The length of each.
    pub d_model: usize,
    /// Draws them. The default is GPT-2's.
    #[config(default = "Initializer::Normal { mean: 0.0, std: 0.02 }")]
    pub initializer: Initializer,
}

impl EmbeddingConfig {
    /// A freshly initialised layer.
    pub fn init(&self, device: &Device) -> Embedding {
        let Self { n_embedding: rows, d_model: width, ref initializer } = *self;
        let weight = initializer.init_with([rows, width], Some(width), Some(rows), device);
        Embedding { weight: weight.into(), norm: None, group: TensorGroup::default() }
    }
}

/// Looks rows up. Unlike Burn's own, it sums the table's gradient in FP32.
#[derive(Module, Debug)]
pub struct Embedding {
    /// `[n_embedding, d_model]`.
    pub weight: Weight,
    /// Applied to each row that is looked up.
    pub norm: Option<Norm>,
    /// The ranks that each have an equal run of the rows.
    #[module(skip)]
    pub group: TensorGroup,
}

impl Embedding {
    /// Maps ids of `[batch, positions]` to `[batch, positions, d_model]`.
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let [batch, positions] = ids.dims();
        self.rows(ids.reshape([batch * positions])).reshape([
            batch,
            positions,
            self.weight.param().dims()[1],
        ])
    }

    /// The row of each of `ids`.
    pub fn rows(&self, ids: Tensor<1, Int>) -> Tensor<2> {
        let rows = self.group.look_up(self.weight.operand(), ids);
        self.norm.iter().fold(rows, |rows, norm| norm.forward(rows))
    }
}

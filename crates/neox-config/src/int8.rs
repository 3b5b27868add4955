//! Which layers compute in INT8, and which keep their weights in it.

use serde::{Deserialize, Serialize};

use crate::{Model, Parameter, Role};

/// A choice of the blocks' linear layers, by texts that their weights' paths contain.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layers(pub Vec<String>);

impl Layers {
    /// All those of `model`, by their paths within a block.
    pub(crate) fn all(model: &Model) -> Self {
        Self(model.matrices(0).map(|it| it.layer().replacen("layers.0.", "", 1)).collect())
    }

    /// Whether `parameter` is the weight of one of them.
    pub fn has(&self, parameter: &Parameter) -> bool {
        parameter.role == Role::Matrix && self.0.iter().any(|text| parameter.path.contains(text))
    }

    /// Refuses a text that matches nothing in `model`.
    pub fn check(&self, model: &Model) -> Result<(), String> {
        let matches = |text: &&String| {
            // Only a block whose number the text holds can match where the first does not.
            let numbers =
                text.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
            let blocks = numbers.chain([0usize]).filter(|&block| block < model.layers);
            blocks.flat_map(|block| model.matrices(block)).any(|it| it.path.contains(*text))
        };
        self.0.iter().find(|text| !matches(text)).map_or(Ok(()), |text| {
            let Self(all) = Self::all(model);
            Err(format!(
                "no linear layer's path contains {text:?}; each block has {}, as in `layers.0.{}.weight`",
                all.join(", "),
                all[0],
            ))
        })
    }
}

/// Training with INT8 products in the blocks' linear layers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Int8Matmul {
    /// Whether the forward product is INT8.
    pub output: bool,
    /// Whether that of the input's gradient is.
    pub input_gradient: bool,
    /// Whether that of the weight's gradient is.
    pub weight_gradient: bool,
    /// Layers that keep the run's precision in all three.
    pub skip: Layers,
}

/// A model whose own weights are not trained, with those of its blocks' linear layers in INT8.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Frozen {
    /// Layers whose weights stay floats.
    pub skip: Layers,
    /// The magnitude from which an activation is multiplied as a float.
    pub outlier_threshold: Option<f64>,
    /// What is trained in their place.
    pub lora: Option<Lora>,
}

impl Default for Frozen {
    /// LLM.int8()'s threshold, and no adapters.
    fn default() -> Self {
        Self { skip: Layers::default(), outlier_threshold: Some(6.0), lora: None }
    }
}

/// Low-rank adapters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lora {
    /// The width between an adapter's two matrices.
    pub rank: usize,
    /// An adapter's output is multiplied by `alpha / rank`.
    pub alpha: f64,
    /// The layers that get one.
    pub targets: Layers,
}

impl Lora {
    /// Far above any useful rank.
    pub const MOST_RANK: usize = 1 << 12;
}

impl Frozen {
    /// Whether `parameter` is stored in INT8.
    pub fn quantizes(&self, parameter: &Parameter) -> bool {
        parameter.role == Role::Matrix && !self.skip.has(parameter)
    }

    /// The matrices of the adapter over `parameter`, if it has one.
    pub fn adapter(&self, parameter: &Parameter) -> Option<[Parameter; 2]> {
        self.lora
            .as_ref()
            .filter(|it| it.targets.has(parameter))
            .map(|it| parameter.adapter(it.rank))
    }
}

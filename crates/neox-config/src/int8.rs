//! Which layers compute in INT8, and which keep their weights in it.

use serde::{Deserialize, Serialize};

/// The paths of a block's linear layers, within the block.
pub const LINEAR_LAYERS: [&str; 4] =
    ["attention.query_key_value", "attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"];

/// A choice of the blocks' linear layers, by texts that their weights' paths contain.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layers(pub Vec<String>);

impl Layers {
    /// Whether the layer at `path`, such as `layers.0.attention.dense`, is one of them.
    pub fn has(&self, path: &str) -> bool {
        let weight = format!("{path}.weight");
        self.0.iter().any(|text| weight.contains(text))
    }

    /// Refuses a text that matches nothing in a model of so many `blocks`.
    pub fn check(&self, blocks: usize) -> Result<(), String> {
        let matches = |text: &&String| {
            // Only a block whose number the text holds can match where the first does not.
            let numbers =
                text.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
            let mut candidates = numbers.chain([0usize]).filter(|&block| block < blocks);
            candidates.any(|block| {
                LINEAR_LAYERS
                    .iter()
                    .any(|layer| format!("layers.{block}.{layer}.weight").contains(*text))
            })
        };
        self.0.iter().find(|text| !matches(text)).map_or(Ok(()), |text| {
            Err(format!(
                "no linear layer's path contains {text:?}; each block has {}, as in `layers.0.{}.weight`",
                LINEAR_LAYERS.join(", "),
                LINEAR_LAYERS[0],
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
    /// The adapter of the layer at `path`, if it has one.
    pub fn lora_of(&self, path: &str) -> Option<&Lora> {
        self.lora.as_ref().filter(|lora| lora.targets.has(path))
    }
}

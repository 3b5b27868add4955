//! How a published family of models names and divides the linear layers that we fuse.

use serde::{Deserialize, Serialize};

/// The family that a model came from. LoRA's targets go by its names, and an export returns to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Family {
    /// transformers' name for it, such as `llama`.
    pub model_type: String,
    /// The path of its list of blocks, such as `model.layers`.
    pub blocks: String,
    /// Each linear layer of a block, such as `self_attn.q_proj`, with its outputs in order.
    pub linears: Vec<(String, Vec<Part>)>,
}

/// A run of a linear layer's outputs that has one purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// Of all heads.
    Queries,
    /// Of all heads of keys.
    Keys,
    /// Of all heads of keys.
    Values,
    /// What attention adds to the residual stream.
    AttentionOutput,
    /// The MLP's inner values.
    Up,
    /// What multiplies those in a gated MLP.
    Gate,
    /// What the MLP adds to the residual stream.
    Down,
}

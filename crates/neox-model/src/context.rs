//! What the layers share in one pass.

use lowbit_kernels::{Dropout, RandomKey, RotaryTable};
use neox_config::Model;

/// What a block needs to know of the pass that it is part of.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub config: &'a Model,
    /// Its first row is that of `first_position`.
    pub rotary: Option<&'a RotaryTable>,
    /// Where the pass's sequences begin; above 0 only in decoding.
    pub first_position: usize,
    pub positions: usize,
    /// `None` turns dropout off.
    pub noise: Option<RandomKey>,
}

/// The places that dropout acts on. Each has a random stream of its own.
#[derive(Clone, Copy)]
pub(crate) enum Site {
    Embeddings,
    AttentionWeights,
    AttentionOutput,
    MlpOutput,
}

impl Context<'_> {
    pub fn dropout(&self, layer: usize, site: Site) -> Dropout {
        let probability = match site {
            Site::AttentionWeights => self.config.attention_dropout,
            Site::Embeddings | Site::AttentionOutput | Site::MlpOutput => {
                self.config.hidden_dropout
            }
        };
        self.noise.map_or(Dropout::NONE, |key| {
            Dropout::new(probability, key.child(layer as u64).child(site as u64))
        })
    }
}

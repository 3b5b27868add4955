//! What the layers share in one pass.

use burn::tensor::Tensor;
use lowbit_kernels::{Dropout, RandomKey};
use neox_config::Model;

use crate::parts::Parts;
use crate::probe::Probe;
use crate::sequences::Sequences;

/// What a block needs to know of the pass that it is part of.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub config: &'a Model,
    pub parts: &'a Parts,
    pub sequences: &'a Sequences,
    /// `None` turns dropout off.
    pub noise: Option<RandomKey>,
    /// Is shown the output of each part of a block.
    pub probe: Option<&'a Probe>,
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
    /// `x`, which is the output of `part` in block number `layer`.
    pub fn shown(&self, layer: usize, part: &str, x: Tensor<2>) -> Tensor<2> {
        if let Some(probe) = self.probe {
            probe.look(&format!("layers.{layer}.{part}"), &x);
        }
        x
    }

    pub fn dropout(&self, layer: usize, site: Site) -> Dropout {
        let probability = match site {
            Site::AttentionWeights => self.config.attention_dropout,
            Site::Embeddings | Site::AttentionOutput | Site::MlpOutput => {
                self.config.hidden_dropout
            }
        };
        self.noise.map_or(Dropout::NONE, |key| {
            let key = key.child(layer as u64).child(site as u64);
            // Other ranks have other heads. Every other mask must be the same on all of them.
            match (site, self.parts.index()) {
                (Site::AttentionWeights, part @ 1..) => {
                    Dropout::new(probability, key.child(part as u64))
                }
                _ => Dropout::new(probability, key),
            }
        })
    }
}
